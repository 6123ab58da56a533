import { UserManager } from "oidc-client-ts";
import type { Config } from "./types";

const TOKEN_STORAGE_KEY = "handrail.token";
let userManager: UserManager | undefined;
let pendingRenewal: ReturnType<UserManager["signinSilent"]> | undefined;

/** Reads the token or authorization code from the URL, then removes it from the URL and the history. */
export async function initializeAuth(config: Config) {
  const fragmentToken = new URLSearchParams(location.hash.slice(1)).get("token");
  if (fragmentToken) {
    sessionStorage.setItem(TOKEN_STORAGE_KEY, fragmentToken);
    history.replaceState(null, "", "/");
  }
  if (!config.issuer || !config.client_id) return;
  userManager = new UserManager({
    authority: config.issuer,
    client_id: config.client_id,
    scope: config.scope || "openid",
    redirect_uri: `${location.origin}/`,
    automaticSilentRenew: false, // its fallback is an iframe, which the Content-Security-Policy forbids
    extraQueryParams:
      config.audience && config.audience !== config.client_id ? { audience: config.audience } : {},
  });
  if (new URLSearchParams(location.search).has("state")) {
    const callbackUrl = location.href;
    history.replaceState(null, "", "/");
    const user = await userManager.signinRedirectCallback(callbackUrl);
    location.replace(`/#${String(user.state ?? "")}`);
  }
}

export async function getAccessToken(): Promise<string | null> {
  if (!userManager) return sessionStorage.getItem(TOKEN_STORAGE_KEY);
  let user = await userManager.getUser();
  if (user?.expired && user.refresh_token) {
    // Concurrent requests share one renewal, because a refresh token may be single-use.
    pendingRenewal ??= userManager.signinSilent().finally(() => (pendingRenewal = undefined));
    user = await pendingRenewal.catch(() => null);
  }
  return user?.access_token ?? null;
}

export const hasOidcProvider = () => userManager !== undefined;
export const signIn = async () => userManager?.signinRedirect({ state: location.hash.slice(1) });

export async function signOut() {
  await userManager?.removeUser();
  location.assign("/");
}
