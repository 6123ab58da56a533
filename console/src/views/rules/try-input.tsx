import { useState } from "preact/hooks";
import { post } from "../../lib/api";
import { type Json } from "../../lib/json";
import { createEmptyValue, resolveSchema, type Schema } from "../../lib/schema";
import { Card, useShowMore } from "../../components/common";
import { Form } from "../../components/dialogs";
import { SchemaEditor } from "../../components/schema-editor";

type TestResult = {
  label: string | null;
  rule: string | null;
  verdicts: { rule: string; matched: boolean; reasons: string[] }[];
};

// Every field is a text box, whose content the server reads as a spreadsheet cell.
const SCHEMAS_BY_KIND: Record<string, Schema> = {
  number: { type: "string", format: "decimal", description: "A number, such as 12,000" },
  boolean: { type: "string", format: "cell", description: "Yes or no" },
  date: { type: "string", format: "cell", description: "A date, such as 2027-03-01" },
};

/** Builds a schema from the kind of each dotted field that the table tests. */
function inferSchema(fields: Record<string, string>) {
  const root: Schema = { properties: Object.create(null) };
  for (const [field, kind] of Object.entries(fields)) {
    const names = field.split(".");
    let parent = root;
    for (const name of names.slice(0, -1)) {
      if (!parent.properties![name]?.properties)
        parent.properties![name] = { properties: Object.create(null) };
      parent.required = [...(parent.required ?? []), name]; // so that the group starts expanded
      parent = parent.properties![name];
    }
    parent.properties![names.at(-1)!] ??= SCHEMAS_BY_KIND[kind] ?? { type: "string", format: "cell" };
  }
  return root;
}

/** The form follows the router's input type or, without one, the table's columns. */
export function TestInputCard(props: {
  schema: Schema;
  fields: Record<string, string>;
  url: string;
  router: string;
  version?: string;
  sha256: string;
  hasDraft: boolean;
  onMatch: (rule: string | null) => void;
}) {
  const { url, router, version } = props;
  const schema = resolveSchema(props.schema, props.schema).properties
    ? props.schema
    : inferSchema(props.fields);
  const [testResult, setTestResult] = useState<TestResult & { sha256: string }>();
  const [input, setInput] = useState<Json>(() => createEmptyValue(schema, schema));
  const result = testResult?.sha256 === props.sha256 ? testResult : undefined;
  const [unmatched, showMoreButton] = useShowMore(
    result?.verdicts.filter(({ matched }) => !matched) ?? [],
    10,
  );
  function clearResult() {
    setTestResult(undefined);
    props.onMatch(null);
  }
  async function submit() {
    clearResult();
    const decision = await post<TestResult>(`${url}/try`, input, { query: { router, version, cells: true } });
    setTestResult({ ...decision, sha256: props.sha256 });
    props.onMatch(decision.rule);
  }
  return (
    <Card title="Try an input">
      {props.hasDraft && <p class="muted">This tries the published rules, not the draft.</p>}
      <Form submitLabel="Try it" submit={submit} submitsOnEnter>
        <SchemaEditor schema={schema} value={input} onChange={(value) => (setInput(value), clearResult())} />
      </Form>
      {result && (
        <div class={`notice ${result.rule ? "success" : "warning"}`} role="status">
          {result.rule ? (
            <p>
              Rule <strong>{result.rule}</strong> sends it to <strong>{result.label}</strong>.
            </p>
          ) : (
            <p>No rule matches.</p>
          )}
          <ul>
            {unmatched.map(({ rule, reasons }) => (
              <li>
                Not {rule}: {reasons.join("; ")}
              </li>
            ))}
          </ul>
          {showMoreButton}
        </div>
      )}
    </Card>
  );
}
