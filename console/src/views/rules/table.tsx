import { useState } from "preact/hooks";
import { get, path } from "../../lib/api";
import { useDraft } from "../../lib/drafts";
import { pluralize, shortenHash } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { buildLinkWithQuery } from "../../lib/route";
import { fetchDefinition, useCurrentUser } from "../../lib/session";
import { Card, DownloadButtons, QueryBoundary, useShowMore } from "../../components/common";
import { type Draft, TableEditor } from "./editor";
import { Canary, Publications, SetAsideNotice } from "./history";
import { TestInputCard } from "./try-input";
import { POLL_SECONDS, type Router, type Rules } from "./types";
import { Upload } from "./upload";

const RULES_PER_POLL_SECOND = 200; // a large table is downloaded less often

export function LiveTable({ workflow, router, version, rule }: Router & { version?: string; rule?: string }) {
  const canPublish = useCurrentUser().hasPermission("publish", workflow);
  const url = path`/workflows/${workflow}/rules`;
  const rules = useQuery(
    () => get<Rules>(url, { router, version }),
    [version],
    ({ rows }) => Math.max(POLL_SECONDS, rows.length / RULES_PER_POLL_SECOND),
  );
  const definition = useQuery(() => fetchDefinition(workflow), [workflow]);
  const [matched, setMatched] = useState<{ sha256: string; rule: string | null }>();
  const [draft, setDraft] = useDraft(`rules/${workflow}/${router}`, undefined);
  return (
    <QueryBoundary query={rules}>
      {({ status, sha256, rows, fields }) => {
        const editorProps = { url, router, status, canPublish, reload: rules.reload };
        return (
          <>
            {sha256 !== status.table && (
              <p class="notice warning row space-between">
                This is not the active version.{" "}
                <a href={buildLinkWithQuery({ version: null, rule: null })}>View the active table</a>
              </p>
            )}
            <SetAsideNotice {...editorProps} />
            {status.canary && <Canary {...editorProps} />}
            {draft ? (
              <TableEditor {...editorProps} draft={draft as Draft} setDraft={setDraft} />
            ) : (
              <Card
                title={`${pluralize(rows.length - 1, "rule")}, version ${shortenHash(sha256)}`}
                flush
                actions={
                  <>
                    <DownloadButtons
                      from={`${url}/file`}
                      query={{ router, version }}
                      name={`${workflow}-rules`}
                      formats={["xlsx", "csv", "yaml"]}
                    />
                    {canPublish && (
                      <button
                        class="small primary"
                        onClick={() => setDraft({ activeSha256: status.table, rows })}
                      >
                        Edit
                      </button>
                    )}
                  </>
                }
              >
                <RuleGrid rows={rows} highlighted={matched?.sha256 === sha256 ? matched.rule : rule} />
              </Card>
            )}
            <div class="two-columns">
              <QueryBoundary query={definition}>
                {({ tables }) => (
                  <TestInputCard
                    {...{ url, router, version, sha256, fields }}
                    schema={tables.find((table) => table.path === router)?.input_schema ?? {}}
                    hasDraft={!!draft}
                    onMatch={(rule) => setMatched({ sha256, rule })}
                  />
                )}
              </QueryBoundary>
              {canPublish && <Upload {...editorProps} />}
            </div>
            <Publications {...editorProps} hasLinks />
          </>
        );
      }}
    </QueryBoundary>
  );
}

function RuleGrid({
  rows: [header, ...rows],
  highlighted,
}: {
  rows: string[][];
  highlighted?: string | null;
}) {
  const [visible, showMoreButton] = useShowMore(rows, 50);
  const offscreen = rows.slice(visible.length).filter(([id]) => id === highlighted);
  const action = header.lastIndexOf("action");
  return (
    <>
      <table class="rule-grid">
        <thead>
          <tr>
            {header.map((title) => (
              <th>{title}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {[...visible, ...offscreen].map((cells) => (
            <tr aria-current={cells[0] === highlighted || undefined}>
              {cells.map((cell, index) => (
                <td data-title={header[index]} class={cell ? "" : "blank"}>
                  {index === action ? (
                    <span class="badge">{cell}</span>
                  ) : index > 1 && index < action ? (
                    cell ? (
                      <code>{cell}</code>
                    ) : (
                      <span class="muted">any</span>
                    )
                  ) : (
                    cell
                  )}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {showMoreButton}
    </>
  );
}
