import { formatCost, formatCount, formatDuration, formatPercent } from "../lib/format";

const WARNING_RATIO = 0.8;

export function formatAmount(amount: number, measure: string) {
  if (measure === "seconds") return amount ? formatDuration(amount * 1000) : "0 s";
  return measure === "dollars" ? formatCost(amount) : formatCount(Math.round(amount));
}

/** The use of a limit. `reserved` is held for calls in flight. */
export function UsageMeter(props: { measure: string; used: number; limit: number; reserved?: number }) {
  const { measure, used, limit, reserved = 0 } = props;
  const ratio = limit ? used / limit : 1;
  const unit = { dollars: "", seconds: " of work" }[measure] ?? ` ${measure}`;
  const text = `${formatAmount(used, measure)} of ${formatAmount(limit, measure)}${unit}`;
  return (
    <div class={`usage-meter ${ratio >= 1 ? "full" : ratio >= WARNING_RATIO ? "high" : ""}`}>
      <span>
        {text}
        {reserved > 0 && <small> + {formatAmount(reserved, measure)} reserved</small>}
      </span>
      <small>{formatPercent(ratio)}</small>
      <div role="meter" aria-label={text} aria-valuemax={limit} aria-valuenow={Math.min(used, limit)}>
        <i style={{ width: formatPercent(Math.min(ratio, 1)) }} />
      </div>
    </div>
  );
}
