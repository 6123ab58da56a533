import { get, path } from "../lib/api";
import { formatDateTime, formatCount, formatDuration } from "../lib/format";
import { useQuery } from "../lib/hooks";
import { useListPosition } from "../lib/list-position";
import { navigate, buildLink, type Route } from "../lib/route";
import { useDefinitions } from "../lib/session";
import type { Definition, Items, ListPage, Machine, StateCount, StateOccupancy } from "../lib/types";
import { Card, EmptyState, QueryBoundary, Page, Select, Status, Table } from "../components/common";
import { type DiagramNode, Diagram } from "../components/diagram";
import { Pager } from "../components/lists";

const PAGE_SIZE = 25;

export function Machines({ id, query }: Route) {
  const definitions = useDefinitions();
  const candidates = definitions.data?.filter(({ machines }) => machines.length) ?? [];
  const selected = id ? candidates.find(({ name }) => name === id) : candidates[0];
  return (
    <Page
      title="State machines"
      actions={
        candidates.length > 0 && (
          <Select
            label="Workflow"
            value={selected?.name}
            options={candidates.map(({ name }) => [name])}
            onSelect={(name) => navigate(buildLink("machines", name))}
          />
        )
      }
    >
      <QueryBoundary query={definitions}>
        {() =>
          selected ? (
            <States key={selected.name} definition={selected} state={query.state} cursor={query.cursor} />
          ) : (
            <EmptyState title="No state machine">
              A workflow appears here once it has a StateMachine that you may read.
            </EmptyState>
          )
        }
      </QueryBoundary>
    </Page>
  );
}

function States({
  definition: { name, machines },
  state,
  cursor,
}: {
  definition: Definition;
  state?: string;
  cursor?: string;
}) {
  const counts = useQuery(
    () => get<Items<StateCount>>(path`/workflows/${name}/states`),
    [],
    () => 5,
  );
  return (
    <QueryBoundary query={counts}>
      {({ items }) => {
        const finalStates = machines.flatMap(({ states }) =>
          states.filter(({ final }) => final).map(({ name }) => name),
        );
        const occupied = items.filter((item) => item.longest && !finalStates.includes(item.state));
        const selectedState =
          state ?? occupied.sort((a, b) => b.longest!.seconds - a.longest!.seconds)[0]?.state;
        return (
          <>
            {machines.map((machine) => (
              <MachineDiagram workflow={name} machine={machine} counts={items} selected={selectedState} />
            ))}
            {selectedState ? (
              <EntitiesInState workflow={name} state={selectedState} cursor={cursor} />
            ) : (
              <EmptyState title="No waiting entities">Start a run of {name} to add an entity.</EmptyState>
            )}
          </>
        );
      }}
    </QueryBoundary>
  );
}

function MachineDiagram({
  workflow,
  machine,
  counts,
  selected,
}: {
  workflow: string;
  machine: Machine;
  counts: StateCount[];
  selected?: string;
}) {
  const nodes = machine.states.map(({ name, initial, final }): DiagramNode => {
    const { count: entityCount = 0, longest } = counts.find(({ state }) => state === name) ?? {};
    return {
      id: name,
      title: name,
      caption: final
        ? "final"
        : longest
          ? `longest ${formatDuration(longest.seconds * 1000)}`
          : initial
            ? "initial"
            : "empty",
      variant: `state ${entityCount ? "taken" : ""} ${name === selected ? "selected" : ""}`,
      href: buildLink("machines", workflow, { state: name }),
      counter: formatCount(entityCount),
    };
  });
  const edges = machine.transitions.map(({ from, to, event, guard, timer }) => ({
    from,
    to,
    label: timer ? `${event} (timer)` : event,
    variant: timer ? "error" : "",
    tooltip: guard ? `${event} if ${guard}` : event,
  }));
  return (
    <Card title={machine.name} flush actions={<small>Choose a state to list its entities</small>}>
      <Diagram name={`States of ${machine.name}`} nodes={nodes} edges={edges} horizontal />
    </Card>
  );
}

function EntitiesInState({ workflow, state, cursor }: { workflow: string; state: string; cursor?: string }) {
  const occupancies = useQuery(
    () =>
      get<ListPage<StateOccupancy>>(path`/workflows/${workflow}/stays`, { state, cursor, limit: PAGE_SIZE }),
    [state, cursor],
    () => 5,
  );
  useListPosition(!!occupancies.data);
  return (
    <Card title={`Longest in “${state}”`} flush>
      <QueryBoundary query={occupancies}>
        {({ items }) =>
          items.length ? (
            <Table headers={["Entity", "Status", "#Time in state"]}>
              {items.map((occupancy) => (
                <tr key={occupancy.run_id} class="clickable">
                  <td>
                    <a data-row class="id" href={buildLink("runs", occupancy.run_id)}>
                      {occupancy.run_id}
                    </a>
                  </td>
                  <td>
                    <Status of={occupancy.status} />
                  </td>
                  <td class="number">
                    <span class="muted wide-only">since {formatDateTime(occupancy.since)} · </span>
                    {formatDuration(occupancy.seconds * 1000)}
                  </td>
                </tr>
              ))}
            </Table>
          ) : (
            <EmptyState title="No entities in this state" />
          )
        }
      </QueryBoundary>
      <Pager cursor={cursor} next={occupancies.data?.next ?? null} query={{ state }} />
    </Card>
  );
}
