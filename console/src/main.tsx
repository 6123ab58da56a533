import { render } from "preact";
import { useState } from "preact/hooks";
import { get } from "./lib/api";
import { initializeAuth, signIn, getAccessToken, hasOidcProvider } from "./lib/auth";
import { useAction, useQuery, useWindowEvent } from "./lib/hooks";
import { SessionContext } from "./lib/session";
import type { Config, CurrentUser, Problem } from "./lib/types";
import { QueryBoundary, ErrorAlert } from "./components/common";
import { StandaloneLayout } from "./components/brand";
import { applyTheme, Shell } from "./shell";
import { Callback } from "./views/callback";

function Console() {
  const [expired, setExpired] = useState(false);
  useWindowEvent("signedout", () => setExpired(true));
  // Pasting a newly printed link into this tab changes only the fragment.
  useWindowEvent("hashchange", () => location.hash.startsWith("#token=") && location.reload());
  const userQuery = useQuery(async () => {
    await initializeAuth(await get<Config>("/config"));
    return (await getAccessToken()) ? get<CurrentUser>("/me") : null;
  }, []);
  if (expired || userQuery.data === null || (userQuery.problem && hasOidcProvider()))
    return <SignIn expired={expired} problem={userQuery.problem} />;
  return (
    <QueryBoundary query={userQuery}>
      {(user) => (
        <SessionContext.Provider value={user!}>
          <Shell />
        </SessionContext.Provider>
      )}
    </QueryBoundary>
  );
}

function SignIn({ expired, problem }: { expired: boolean; problem?: Problem }) {
  const action = useAction();
  return (
    <StandaloneLayout>
      <div class="card card-body stack">
        <h1>{expired ? "Sign in again" : "Sign in"}</h1>
        <ErrorAlert problem={action.problem ?? problem} />
        {hasOidcProvider() ? (
          <>
            <p class="muted">Use your organisation's account to see your tasks and runs.</p>
            <button class="primary" aria-busy={action.busy} onClick={() => action.run(signIn)}>
              Sign in
            </button>
          </>
        ) : (
          <p>
            Open the link that <code>handrail serve</code> printed when it last started. It contains the
            access token.
          </p>
        )}
      </div>
    </StandaloneLayout>
  );
}

applyTheme();
render(
  location.pathname.startsWith("/callbacks/") ? <Callback /> : <Console />,
  document.getElementById("app")!,
);
