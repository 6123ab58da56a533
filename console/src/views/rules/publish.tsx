/** The parts that the reviews of a table and of examples share. */
import { formatCount, pluralize } from "../../lib/format";
import { buildLink } from "../../lib/route";
import { Table } from "../../components/common";
import { Form, showToast, TextAreaField } from "../../components/dialogs";
import type { Replay, RouteChange } from "./types";

export function PublishForm(props: {
  publish: (note: string, percent?: number) => Promise<unknown>;
  close: () => void;
}) {
  async function submit({ note, percent }: Record<string, string>) {
    await props.publish(note, percent ? Number(percent) : undefined);
    showToast(percent ? "Canary started" : "Published");
    props.close();
  }
  return (
    <Form submitLabel="Publish" submit={submit} cancel={props.close}>
      <TextAreaField name="note" label="Why this change?" />
      <label class="field">
        <span>
          Canary: percent of runs <small>leave empty for all runs</small>
        </span>
        <input type="number" name="percent" min={0.1} max={99.9} step="any" />
      </label>
    </Form>
  );
}

export const RouteChangeCell = ({
  old_label,
  new_label,
  noLabel = "no route",
}: RouteChange & { noLabel?: string }) => (
  <td>
    <del class="nowrap">{old_label ?? noLabel}</del> → <ins class="nowrap">{new_label ?? noLabel}</ins>
  </td>
);

export const ReplayReport = ({ changed, decisions, moves, noLabel }: Replay & { noLabel?: string }) => (
  <>
    <h3>
      {formatCount(changed)} of {pluralize(decisions, "recent decision")} would change route
    </h3>
    {moves.length > 0 && (
      <Table headers={["Route", "Example runs", "#Runs"]}>
        {moves.map((move) => (
          <tr>
            <RouteChangeCell {...move} noLabel={noLabel} />
            <td>
              <div class="row">
                {move.runs.map((run) => (
                  <a class="id truncate example-run" title={run} href={buildLink("runs", run)}>
                    {run}
                  </a>
                ))}
              </div>
            </td>
            <td class="number">{formatCount(move.count)}</td>
          </tr>
        ))}
      </Table>
    )}
  </>
);
