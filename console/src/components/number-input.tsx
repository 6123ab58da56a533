/** A text box for a number. The server reads it, with the parser of uploaded files. */
import { useRef, useState } from "preact/hooks";
import { post, toProblem } from "../lib/api";
import { useFieldCheck } from "../lib/field-checks";
import { isJsonEqual, type Json, MASK, parse, toText } from "../lib/json";

const PLAIN_INTEGER = /^-?(0|[1-9]\d*)$/;
const DECIMAL_MARK = (0.5).toLocaleString().includes(",") ? "," : ".";

// A draft holds a refused text as the field's value. It must be refused again when its form reopens.
const refusedTexts = new Set<Json>();

type Props = {
  value: Json;
  onChange: (value: Json) => void;
  onError: (message?: string) => void;
  emptyValue: Json;
  isDecimal: boolean; // its value is a string, which loses no digits
  attributes: { id: string; placeholder: string };
};
type Typed = { text: string; value: Json; isParsed: boolean };

export function NumberInput(props: Props) {
  const { value, emptyValue, isDecimal, attributes } = props;
  const [lastTyped, setTyped] = useState<Typed | undefined>(
    refusedTexts.has(value) ? { text: toText(value), value, isParsed: false } : undefined,
  );
  // What was typed stays as long as it stands for `value`, which can also change from outside.
  const typed = lastTyped && isJsonEqual(lastTyped.value, value) ? lastTyped : undefined;
  const latest = useRef({ ...props, typed });
  latest.current = { ...props, typed };
  const toValue = (digits: string) => (isDecimal ? digits : parse(digits));

  function update(next: Typed) {
    latest.current.typed = next;
    setTyped(next);
    latest.current.onChange(next.value);
  }
  /** Returns why the text is not a number, or undefined once the number is the field's value. */
  async function parseText(): Promise<string | undefined> {
    const { text, isParsed } = latest.current.typed ?? {};
    if (text === undefined || isParsed) return undefined;
    try {
      const number = await post<{ value: string }>("/numbers/parse", { text, decimal_mark: DECIMAL_MARK });
      if (latest.current.typed?.text === text) update({ text, value: toValue(number.value), isParsed: true });
    } catch (error) {
      refusedTexts.add(text);
      if (latest.current.typed?.text === text) return toProblem(error).detail;
    }
    return parseText(); // the text may have changed meanwhile
  }
  async function checkText() {
    const message = await parseText();
    latest.current.onError(message);
    return !message;
  }
  function onInput(text: string) {
    props.onError(undefined);
    if (!text.trim()) update({ text, value: emptyValue, isParsed: true });
    else if (PLAIN_INTEGER.test(text)) update({ text, value: toValue(text), isParsed: true });
    else update({ text, value: text, isParsed: text === MASK });
    parseText();
  }
  useFieldCheck(checkText);
  const isReworded = typed?.isParsed && !!typed.text.trim() && Number(typed.text) !== Number(toText(value));
  return (
    <div class="number-input">
      <input
        {...attributes}
        type="text"
        autocomplete="off"
        value={typed?.text ?? toText(value ?? undefined)}
        onInput={(event) => onInput(event.currentTarget.value)}
        onBlur={checkText}
      />
      {isReworded && value !== MASK && <small>read as {toText(value)}</small>}
    </div>
  );
}
