import { useEffect, useErrorBoundary, useLayoutEffect, useRef, useState } from "preact/hooks";
import { toProblem } from "./lib/api";
import { signOut, hasOidcProvider } from "./lib/auth";
import { useWindowEvent } from "./lib/hooks";
import { isShortcut } from "./lib/keys";
import { navigate, buildLink, type Route, useRoute } from "./lib/route";
import { useCurrentUser } from "./lib/session";
import { Toast } from "./components/dialogs";
import { EmptyState, Select, ErrorAlert } from "./components/common";
import { Brand } from "./components/brand";
import { Inbox } from "./views/inbox/inbox";
import { Limits } from "./views/limits";
import { Machines } from "./views/machines";
import { Overview } from "./views/overview";
import { Rules } from "./views/rules/rules";
import { RunPage } from "./views/run/run";
import { Runs } from "./views/runs";

const THEME_STORAGE_KEY = "handrail.theme";
const SECTIONS = [
  { key: "inbox", title: "Inbox", View: Inbox, icon: "M3 13h5l1.500 3h5L16 13h5M3 13l3-8h12l3 8v6H3z" },
  { key: "runs", title: "Runs", View: Runs, icon: "M4 6h9M8 12h10M13 18h7" },
  {
    key: "machines",
    title: "State machines",
    View: Machines,
    icon: "M3 4h7v6H3zM14 14h7v6h-7zM10 7h7.500v7M6.500 10v7H14",
  },
  { key: "rules", title: "Rules", View: Rules, icon: "M4 5h16v14H4zM4 10h16M4 14.500h16M10 5v14" },
  { key: "overview", title: "Overview", View: Overview, icon: "M5 20v-7M12 20V5M19 20V9" },
  { key: "limits", title: "Limits", View: Limits, icon: "M4.500 18a9 9 0 1 1 15 0M12 14l4-5" },
];

export function applyTheme(theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "") {
  localStorage.setItem(THEME_STORAGE_KEY, theme);
  document.documentElement.style.colorScheme = theme;
}

function onShortcut(event: KeyboardEvent) {
  if (!isShortcut(event)) return;
  const section = SECTIONS[Number(event.key) - 1];
  if (section) navigate(buildLink(section.key));
  if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll<HTMLElement>("[data-row]")];
    rows[rows.indexOf(document.activeElement as HTMLElement) + (event.key === "j" ? 1 : -1)]?.focus();
  }
}

export function Shell() {
  const route = useRoute();
  const user = useCurrentUser();
  const main = useRef<HTMLElement>(null);
  const [theme, setTheme] = useState(localStorage.getItem(THEME_STORAGE_KEY) ?? "");
  const page = route.section === "runs" ? `runs/${route.id}` : route.section;
  useWindowEvent("keydown", onShortcut);
  useEffect(() => applyTheme(theme), [theme]);
  // A layout effect, so that it cannot undo a list's restored position.
  useLayoutEffect(() => {
    if (!main.current!.contains(document.activeElement)) main.current!.focus();
    scrollTo(0, 0);
  }, [page]);
  return (
    <div class="shell">
      <aside>
        <Brand />
        <nav aria-label="Sections">
          {SECTIONS.map(({ key, title, icon }, index) => (
            <a href={buildLink(key)} aria-current={key === route.section ? "page" : undefined}>
              <svg viewBox="0 0 24 24" aria-hidden="true">
                <path d={icon} />
              </svg>
              {title}
              <kbd aria-hidden="true">{index + 1}</kbd>
            </a>
          ))}
        </nav>
        <footer>
          <div>
            <strong>{user.id}</strong>
            <div class="muted">{user.roles.join(", ") || "no roles"}</div>
          </div>
          <Select
            label="Theme"
            value={theme}
            options={[
              ["", "System"],
              ["light", "Light"],
              ["dark", "Dark"],
            ]}
            onSelect={setTheme}
          />
          {hasOidcProvider() && <button onClick={signOut}>Sign out</button>}
        </footer>
      </aside>
      <main ref={main} class="stack" tabIndex={-1}>
        <Section key={page} {...route} />
      </main>
      <Toast />
    </div>
  );
}

function Section(route: Route) {
  const [error, retry] = useErrorBoundary();
  if (error) return <ErrorAlert problem={toProblem(error)} retry={retry} />;
  if (route.section === "runs" && route.id) return <RunPage id={route.id} query={route.query} />;
  const View = SECTIONS.find(({ key }) => key === route.section)?.View;
  return View ? (
    <View {...route} />
  ) : (
    <EmptyState title="Page not found">Choose a section from the menu.</EmptyState>
  );
}
