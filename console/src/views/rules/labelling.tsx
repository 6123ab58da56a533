import { get, path } from "../../lib/api";
import { formatDuration } from "../../lib/format";
import { useQuery } from "../../lib/hooks";
import { useCurrentUser } from "../../lib/session";
import { ErrorAlert } from "../../components/common";
import { PublishExamplesButton } from "./examples";
import { Canary, Publications, SetAsideNotice } from "./history";
import { TextList, type TextListProps } from "./queued-texts";
import { POLL_SECONDS, type VersionStatus } from "./types";

export function Labelling(props: TextListProps) {
  const { workflow, router } = props;
  const url = path`/workflows/${workflow}/intents/versions`;
  const canPublish = useCurrentUser().hasPermission("publish", workflow);
  const status = useQuery(
    () => get<VersionStatus>(url, { router }),
    [],
    () => POLL_SECONDS,
  );
  const versionProps = status.data && { url, router, canPublish, status: status.data, reload: status.reload };
  return (
    <>
      <ErrorAlert problem={status.problem} retry={status.reload} />
      {versionProps && (
        <>
          <SetAsideNotice {...versionProps} />
          {versionProps.status.canary && <Canary {...versionProps} />}
          <div class="row space-between">
            <p class="muted">
              An equal text follows its label within {formatDuration(versionProps.status.refresh * 1000)}.
              Publish the labels as examples, and the router learns from them for similar texts.
            </p>
            <PublishExamplesButton {...versionProps} />
          </div>
        </>
      )}
      <TextList {...props} />
      {versionProps && <Publications {...versionProps} />}
    </>
  );
}
