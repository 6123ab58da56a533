/** Forms, confirmation dialogs and toast notifications. */
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { type FieldCheck, FieldChecksContext, runFieldChecks } from "../lib/field-checks";
import { useAction, useWindowEvent } from "../lib/hooks";
import { type Children, ErrorAlert } from "./common";
import { FieldErrorsContext } from "./schema-editor";

type FormProps = Children & {
  submitLabel: string;
  danger?: boolean;
  submitsOnEnter?: boolean; // only for a form that changes nothing
  submit: (fields: Record<string, string>) => Promise<unknown>;
  cancel?: () => void;
};

/** `submit` receives the named inputs. Server validation errors are shown at their fields. */
export function Form({ submitLabel, danger, submitsOnEnter, submit, cancel, children }: FormProps) {
  const action = useAction();
  const form = useRef<HTMLFormElement>(null);
  const [isEdited, setIsEdited] = useState(false);
  const [errorsShownInline, setErrorsShownInline] = useState(false);
  const checks = useRef(new Set<FieldCheck>()).current;
  const latestSubmit = useRef(submit); // a check can change the value that `submit` has captured
  latestSubmit.current = submit;
  const findInvalidInputs = () => form.current?.querySelectorAll<HTMLElement>("[aria-invalid=true]") ?? [];
  useLayoutEffect(() => {
    const invalidInputs = findInvalidInputs();
    invalidInputs[0]?.focus();
    setErrorsShownInline(invalidInputs.length >= (action.problem?.errors?.length || 1));
  }, [action.problem]);
  function onSubmit(event: Event) {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(form.current!)) as Record<string, string>;
    action.run(async () => {
      if (checks.size && !(await runFieldChecks(checks))) return findInvalidInputs()[0]?.focus();
      await latestSubmit.current(fields);
      setIsEdited(false);
    });
  }
  function onKeyDown(event: KeyboardEvent) {
    if (event.key !== "Enter") return;
    const isInEditor = (event.target as Element).matches(".field :is(input:not([type=file]), select)");
    if (event.ctrlKey || event.metaKey || (isInEditor && !submitsOnEnter)) event.preventDefault();
    if (event.ctrlKey || event.metaKey) form.current!.requestSubmit();
  }
  return (
    <form
      ref={form}
      class="stack"
      onSubmit={onSubmit}
      onKeyDown={onKeyDown}
      onInput={() => setIsEdited(true)}
      data-edited={isEdited || undefined}
    >
      <FieldErrorsContext.Provider value={action.problem?.errors ?? []}>
        <FieldChecksContext.Provider value={checks}>{children}</FieldChecksContext.Provider>
      </FieldErrorsContext.Provider>
      {!errorsShownInline && <ErrorAlert problem={action.problem} />}
      <div class="row buttons">
        <button class={danger ? "danger" : "primary"} aria-busy={action.busy}>
          {submitLabel}
        </button>
        {cancel && (
          <button type="button" onClick={cancel}>
            Back
          </button>
        )}
      </div>
    </form>
  );
}

export function Dialog({ title, close, children }: Children & { title: string; close: () => void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    const element = dialog.current!;
    element.showModal();
    return () => element.close(); // restores the previous focus
  }, []);
  // Like the other shortcuts, Esc is off while a form has unsent input.
  function onKeyDown(event: KeyboardEvent) {
    if (event.key === "Escape" && dialog.current!.querySelector("form[data-edited]")) event.preventDefault();
  }
  return (
    <dialog
      ref={dialog}
      aria-label={title}
      onKeyDown={onKeyDown}
      onCancel={(event) => event.target === dialog.current && close()}
    >
      <h2>{title}</h2>
      {children}
    </dialog>
  );
}

/** A button that opens a form in a dialog. */
export function DialogButton(props: FormProps & { label: string; title: string; variant?: string }) {
  const [open, setOpen] = useState(false);
  const close = () => setOpen(false);
  return (
    <>
      <button class={props.variant} onClick={() => setOpen(true)}>
        {props.label}
      </button>
      {open && (
        <Dialog title={props.title} close={close}>
          <Form {...props} submit={(fields) => props.submit(fields).then(close)} cancel={close} />
        </Dialog>
      )}
    </>
  );
}

export const TextAreaField = ({
  name,
  label,
  required,
  value,
  onInput,
}: {
  name: string;
  label: string;
  required?: boolean;
  value?: string;
  onInput?: (value: string) => void;
}) => (
  <label class="field">
    <span>
      {label} {!required && <small>optional</small>}
    </span>
    <textarea
      name={name}
      required={required}
      value={value}
      onInput={(event) => onInput?.(event.currentTarget.value)}
    />
  </label>
);

type ToastMessage = { text: string; subject?: string };

/** `subject` names what `text` is about, since the page may show something else by then. */
export const showToast = (text: string, subject?: string) =>
  void dispatchEvent(new CustomEvent("toast", { detail: { text, subject } }));

export function Toast() {
  const [toast, setToast] = useState<ToastMessage>();
  useWindowEvent<CustomEvent<ToastMessage>>("toast", (event) => setToast(event.detail));
  useEffect(() => {
    const timer = setTimeout(() => setToast(undefined), 4000 + 50 * (toast?.text.length ?? 0));
    return () => clearTimeout(timer);
  }, [toast]);
  return (
    <div role="status">
      {toast && (
        <div class="toast">
          {toast.subject && <strong>{toast.subject}: </strong>}
          <span>{toast.text}</span>
        </div>
      )}
    </div>
  );
}
