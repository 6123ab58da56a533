import type { Children } from "./common";

export const Brand = () => (
  <div class="brand">
    <img src="/console/icon.svg" alt="" width={24} height={24} />
    Handrail
  </div>
);

/** Page layout without the navigation. */
export const StandaloneLayout = ({ children }: Children) => (
  <main class="standalone stack">
    <Brand />
    {children}
  </main>
);
