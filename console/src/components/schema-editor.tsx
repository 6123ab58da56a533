/** An editor for a value, generated from its JSON Schema. Validation errors come from the server. */
import { createContext } from "preact";
import { useContext, useId, useState } from "preact/hooks";
import { path as apiPath, post } from "../lib/api";
import { capitalize, humanize } from "../lib/format";
import { useAction } from "../lib/hooks";
import {
  toText,
  isJsonEqual,
  isJsonObject,
  type Json,
  parse,
  type Path,
  formatJson,
  spliceItem,
} from "../lib/json";
import { createEmptyValue, isFile, type Schema, type ResolvedSchema, resolveSchema } from "../lib/schema";
import type { FieldError } from "../lib/types";
import { Checkbox, ErrorAlert } from "./common";
import { NumberInput } from "./number-input";

export const FieldErrorsContext = createContext<FieldError[]>([]);

type EditorOptions = { root: Schema; workflow?: string; isMergePatch?: boolean; editable?: string[] };
type ValueProps = { value: Json; onChange: (value: Json) => void };
type FieldProps = ValueProps & {
  schema: Schema;
  path: Path;
  label: string;
  optional?: boolean;
  editorOptions: EditorOptions;
};
type ControlProps = ValueProps & {
  resolved: ResolvedSchema;
  editorOptions: EditorOptions;
  attributes: { id: string };
  onError: (message?: string) => void;
};

/**
 * `bodyKey` is the value's key in the request body. `workflow` enables file uploads.
 * With `isMergePatch`, a cleared field is sent as empty, because omitting it would keep the old value.
 * `editable` has the dotted paths of the only fields that may change.
 */
export function SchemaEditor(
  props: ValueProps & Omit<EditorOptions, "root"> & { schema: Schema | null; bodyKey?: string },
) {
  const root = props.schema ?? {};
  const [asJson, setAsJson] = useState(false);
  const errors = useContext(FieldErrorsContext).map((error) =>
    error.path[0] === props.bodyKey ? { ...error, path: error.path.slice(1) } : error,
  );
  const hasForm = !!resolveSchema(root, root).properties;
  return (
    <FieldErrorsContext.Provider value={errors}>
      <Field
        key={asJson}
        value={props.value}
        onChange={props.onChange}
        schema={asJson ? {} : root}
        path={[]}
        label={asJson ? "JSON" : "Value"}
        editorOptions={{
          root,
          workflow: props.workflow,
          isMergePatch: props.isMergePatch,
          editable: props.editable,
        }}
      />
      {hasForm && <Checkbox label="Edit as JSON" checked={asJson} onToggle={setAsJson} />}
    </FieldErrorsContext.Provider>
  );
}

/** Whether the field at `path` may change or, with `partially`, whether any descendant may. */
function isEditable({ editable }: EditorOptions, path: Path, partially = false) {
  const patterns = editable?.map((pattern) => pattern.split(".")) ?? [[]];
  return patterns.some((names) =>
    names.every((name, depth) =>
      depth < path.length ? name === "*" || name === String(path[depth]) : partially,
    ),
  );
}

function Field(props: FieldProps) {
  const { path, label, optional, editorOptions, value, onChange } = props;
  const id = useId();
  const [inputError, onError] = useState<string>();
  const resolved = resolveSchema(props.schema, editorOptions.root);
  const isUpload = isFile(resolved) && editorOptions.workflow;
  const Group = isUpload
    ? undefined
    : resolved.properties
      ? ObjectFields
      : resolved.items
        ? ArrayFields
        : undefined;
  const serverErrors = useContext(FieldErrorsContext).filter(
    (error) =>
      path.every((part, index) => part === error.path[index]) &&
      (!Group || error.path.length === path.length),
  );
  const errors = inputError ? [{ path, message: inputError }] : serverErrors;
  const errorList = errors.length > 0 && (
    <div class="field-error" id={`${id}-description`} role="alert">
      {errors.map((error) => (
        <p>
          {[error.path.slice(path.length).join("."), capitalize(error.message)].filter(Boolean).join(": ")}
        </p>
      ))}
    </div>
  );
  const disabled = !isEditable(editorOptions, path, true);
  if (Group) {
    return (
      <fieldset class={path.length ? "group" : ""} aria-invalid={errors.length > 0} disabled={disabled}>
        {path.length > 0 && <legend>{label}</legend>}
        <Group {...props} resolved={resolved} />
        {errorList}
      </fieldset>
    );
  }
  const Input = isUpload ? FileInput : selectInput(resolved);
  const attributes = {
    id,
    disabled,
    "aria-invalid": errors.length > 0,
    "aria-describedby": `${id}-description`,
  };
  return (
    <div class="field">
      <span>
        <label for={id}>{label}</label> {optional && <small>optional</small>}
      </span>
      <Input {...{ resolved, editorOptions, value, onChange, onError, attributes }} />
      {errorList || (resolved.description && <small id={`${id}-description`}>{resolved.description}</small>)}
    </div>
  );
}

function selectInput({ enum: options, type, format }: ResolvedSchema) {
  if (options || type === "boolean") return EnumInput;
  return type === "number" || type === "integer" || format === "decimal" ? NumberControl : TextInput;
}

function ObjectFields({
  resolved,
  path,
  label,
  optional,
  editorOptions,
  value,
  onChange,
}: FieldProps & { resolved: ResolvedSchema }) {
  const fields = isJsonObject(value) ? value : {};
  // Optional objects start collapsed, which also stops the recursion of self-referential types.
  if (!isJsonObject(value) && (optional || resolved.nullable)) {
    return (
      <button
        type="button"
        class="small"
        disabled={!isEditable(editorOptions, path)}
        onClick={() =>
          onChange(createEmptyValue({ ...resolved, nullable: false } as ResolvedSchema, editorOptions.root))
        }
      >
        Add {label.toLowerCase()}
      </button>
    );
  }
  return (
    <>
      {Object.entries(resolved.properties!).map(([name, schema]) => (
        <Field
          key={name}
          {...{ schema, editorOptions }}
          path={[...path, name]}
          label={humanize(name)}
          optional={!resolved.required?.includes(name)}
          value={fields[name]}
          onChange={(changed) => onChange({ ...fields, [name]: changed })}
        />
      ))}
      {resolved.nullable && isEditable(editorOptions, path) && (
        <button type="button" class="small" onClick={() => onChange(null)}>
          Remove {label.toLowerCase()}
        </button>
      )}
    </>
  );
}

function ArrayFields({
  resolved,
  path,
  label,
  editorOptions,
  value,
  onChange,
}: FieldProps & { resolved: ResolvedSchema }) {
  const items: Json[] = Array.isArray(value) ? value : [];
  return (
    <>
      {items.map((item, index) => (
        // Inputs hold local text state, so the key remounts them when indexes shift.
        <div class="item" key={`${index}/${items.length}`}>
          <Field
            schema={resolved.items!}
            editorOptions={editorOptions}
            path={[...path, index]}
            label={`${label} ${index + 1}`}
            value={item}
            onChange={(changed) => onChange(spliceItem(items, index, changed))}
          />
          <button
            type="button"
            class="small"
            aria-label={`Remove ${label} ${index + 1}`}
            disabled={!isEditable(editorOptions, path)}
            onClick={() => onChange(spliceItem(items, index))}
          >
            Remove
          </button>
        </div>
      ))}
      <button
        type="button"
        class="small"
        disabled={!isEditable(editorOptions, path)}
        onClick={() =>
          onChange(spliceItem(items, items.length, createEmptyValue(resolved.items!, editorOptions.root)))
        }
      >
        Add to {label.toLowerCase()}
      </button>
    </>
  );
}

function EnumInput({ resolved, editorOptions, value, onChange, attributes }: ControlProps) {
  const options = resolved.enum ?? [true, false];
  const selectedIndex = options.indexOf(value === undefined ? resolved.default : value);
  const selectOption = (index: number) =>
    onChange(index >= 0 ? options[index] : editorOptions.isMergePatch ? null : undefined);
  return (
    <select
      {...attributes}
      value={selectedIndex}
      onChange={(event) => selectOption(Number(event.currentTarget.value))}
    >
      {(selectedIndex < 0 || resolved.nullable) && <option value={-1} />}
      {options.map((option, index) => (
        <option value={index}>{option === true ? "Yes" : option === false ? "No" : toText(option)}</option>
      ))}
    </select>
  );
}

/** Returns the value of a cleared text box. */
const getClearedValue = ({ resolved, editorOptions }: ControlProps) =>
  !editorOptions.isMergePatch ? undefined : resolved.nullable ? null : "";

const NumberControl = (props: ControlProps) => (
  <NumberInput
    {...props}
    emptyValue={getClearedValue(props)}
    isDecimal={props.resolved.type === "string"}
    attributes={{ ...props.attributes, placeholder: toText(props.resolved.default ?? undefined) }}
  />
);

function TextInput(props: ControlProps) {
  const { resolved, value, onChange, attributes } = props;
  const isJson = resolved.type !== "string";
  const formatValue = () => (value == null ? "" : isJson ? formatJson(value) : toText(value));
  // What was typed stays as long as it stands for `value`, which can also change from outside.
  const [typed, setTyped] = useState<{ text: string; value: Json }>();
  const text = typed && isJsonEqual(typed.value, value) ? typed.text : formatValue();

  function onInput({ currentTarget: input }: { currentTarget: HTMLInputElement | HTMLTextAreaElement }) {
    input.setCustomValidity("");
    let parsed: Json = input.value;
    try {
      if (!input.value) parsed = getClearedValue(props);
      else if (isJson) parsed = parse(input.value);
    } catch (error) {
      input.setCustomValidity(`Invalid JSON. ${(error as Error).message}`);
      parsed = value;
    }
    setTyped({ text: input.value, value: parsed });
    onChange(parsed);
  }
  const inputProps = {
    ...attributes,
    value: text,
    placeholder: toText(resolved.default ?? undefined),
    onInput,
  };
  if (isJson) return <textarea {...inputProps} class="code" spellcheck={false} />;
  if (resolved.format === "date") return <input {...inputProps} type="date" />;
  if (resolved.format) return <input {...inputProps} type="text" autocomplete="off" />;
  return <textarea {...inputProps} class="line" rows={1} />;
}

function FileInput({ editorOptions, value, onChange, attributes }: ControlProps) {
  const action = useAction();
  const uploadFile = (file: File) =>
    post(apiPath`/workflows/${editorOptions.workflow!}/files`, file, { query: { name: file.name } }).then(
      onChange,
    );
  return (
    <>
      <input
        {...attributes}
        type="file"
        onChange={({ currentTarget: { files } }) => files?.[0] && action.run(() => uploadFile(files[0]))}
      />
      {action.busy ? (
        <small>Uploading…</small>
      ) : (
        isJsonObject(value) && <small>Attached: {toText(value.name)}</small>
      )}
      <ErrorAlert problem={action.problem} />
    </>
  );
}
