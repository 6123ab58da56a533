import { get, path } from "../../lib/api";
import { useQuery } from "../../lib/hooks";
import { buildLink, type Route } from "../../lib/route";
import { fetchDefinition, useCurrentUser } from "../../lib/session";
import type { Items } from "../../lib/types";
import { EmptyState, QueryBoundary, Page, type Tab, Tabs } from "../../components/common";
import { Labelling } from "./labelling";
import { LiveTable } from "./table";

/** A router has a decision table or, if it routes by intent, labels. */
async function fetchRouters(workflow: string) {
  const [{ tables }, intents] = await Promise.all([
    fetchDefinition(workflow),
    get<Items<{ router: string; labels: string[] }>>(path`/workflows/${workflow}/intents`),
  ]);
  return [
    ...tables.map(({ path }) => ({
      workflow,
      router: path,
      labels: null,
      title: tables.length > 1 ? `${workflow} / ${path}` : workflow,
    })),
    ...intents.items.map(({ router, labels }) => ({
      workflow,
      router,
      labels,
      title: `Texts for ${router}`,
    })),
  ];
}

export function Rules({ id, query }: Route) {
  const user = useCurrentUser();
  const names = [...new Set([...user.listWorkflows("read"), ...user.listWorkflows("publish")])];
  const routers = useQuery(async () => (await Promise.all(names.map(fetchRouters))).flat(), names);
  return (
    <Page title="Rules">
      <QueryBoundary query={routers}>
        {(loadedRouters) => {
          const selected = loadedRouters.find(
            ({ workflow, router }) => workflow === (id ?? workflow) && router === (query.router ?? router),
          );
          const tabs = loadedRouters.map(({ workflow, router, title }): Tab => [
            title,
            title,
            buildLink("rules", workflow, { router }),
          ]);
          return (
            <>
              {tabs.length > 0 && <Tabs tabs={tabs} current={selected?.title ?? ""} />}
              {!selected ? (
                <EmptyState title="No rules here">
                  Decision tables appear here, and so do the texts that an intent router could not classify.
                </EmptyState>
              ) : selected.labels ? (
                <Labelling
                  key={selected.title}
                  {...selected}
                  labels={selected.labels}
                  list={query.list}
                  cursor={query.cursor}
                />
              ) : (
                <LiveTable key={selected.title} {...selected} version={query.version} rule={query.rule} />
              )}
            </>
          );
        }}
      </QueryBoundary>
    </Page>
  );
}
