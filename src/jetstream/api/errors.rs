//! The API's errors: one table of codes and texts, which are nats-server's.

use std::borrow::Cow;
use std::fmt::Display;

use serde::Serialize;

/// A refusal, as the `error` of a response or of a publish's ack.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{description} ({err_code})")]
pub struct ApiError {
    /// The class of error, numbered as in HTTP.
    pub code: u16,
    /// The number by which clients recognise it.
    pub err_code: u16,
    pub description: Cow<'static, str>,
}

/// Makes a constructor of each row. One that takes no argument does not allocate.
macro_rules! errors {
    ($($name:ident($($argument:ident)?) = $code:literal, $err_code:literal, $text:literal;)*) => {
        impl ApiError {
            $(pub fn $name($($argument: impl Display)?) -> Self {
                Self { code: $code, err_code: $err_code, description: errors!(@describe $text $($argument)?) }
            })*
        }
    };
    (@describe $text:literal) => { Cow::Borrowed($text) };
    (@describe $text:literal $argument:ident) => { Cow::Owned(format!($text, $argument = $argument)) };
}

errors! {
    // Requests.
    bad_request() = 400, 10003, "bad request";
    no_suitable_peers(cause) = 400, 10005, "no suitable peers for placement, {cause}";
    clustering_required() = 503, 10010, "JetStream clustering support required";
    invalid_json(cause) = 400, 10025, "invalid JSON: {cause}";
    not_empty_request() = 400, 10038, "expected an empty request payload";
    not_enabled_for_account() = 503, 10039, "JetStream not enabled for account";
    stream_mismatch() = 400, 10056, "stream name in subject does not match request";
    pedantic(cause) = 400, 10157, "pedantic mode: {cause}";
    required_api_level() = 412, 10185, "JetStream minimum api level required";

    // Resources.
    account_exceeded() = 400, 10002, "resource limits exceeded for account";
    insufficient_resources() = 503, 10023, "insufficient resources";
    too_many_requests() = 429, 10167, "too many requests";
    maximum_consumers() = 400, 10026, "maximum consumers limit reached";
    maximum_streams() = 400, 10027, "maximum number of streams reached";
    memory_exceeded() = 500, 10028, "insufficient memory resources available";
    storage_exceeded() = 500, 10047, "insufficient storage resources available";
    max_bytes_required() = 400, 10113, "account requires a stream config to have max bytes set";
    max_stream_bytes_exceeded() = 400, 10122, "stream max bytes exceeds account limit max stream bytes";

    // Streams.
    stream_create_failed(cause) = 500, 10049, "{cause}";
    stream_failed(cause) = 500, 10051, "{cause}";
    invalid_config(cause) = 500, 10052, "{cause}";
    stream_name_in_use() = 400, 10058, "stream name already in use with a different configuration";
    stream_not_found() = 404, 10059, "stream not found";
    subjects_overlap() = 400, 10065, "subjects overlap with an existing stream";
    stream_update_failed(cause) = 500, 10069, "{cause}";
    replicas_not_supported() = 500, 10074, "replicas > 1 not supported in non-clustered mode";
    stream_name_has_separators() = 400, 10128, "Stream name can not contain path separators";
    replicas_negative() = 400, 10133, "replicas count cannot be negative";
    stream_offline(cause) = 500, 10194, "stream is offline: {cause}";

    // Stored messages.
    no_message_found() = 404, 10037, "no message found";
    sequence_not_found(seq) = 400, 10043, "sequence {seq} not found";
    message_delete_failed(cause) = 500, 10057, "{cause}";
    purge_failed(cause) = 500, 10110, "{cause}";

    // Publishes.
    message_too_large() = 400, 10054, "message size exceeds maximum allowed";
    wrong_stream() = 400, 10060, "expected stream does not match";
    wrong_last_msg_id(id) = 400, 10070, "wrong last msg ID: {id}";
    wrong_last_sequence(seq) = 400, 10071, "wrong last sequence: {seq}";
    store_failed(cause) = 503, 10077, "{cause}";
    headers_too_large() = 400, 10097, "header size exceeds maximum allowed of 64k";
    rollup_failed(cause) = 500, 10111, "{cause}";
    ttl_invalid() = 400, 10165, "invalid per-message TTL";
    ttl_disabled() = 400, 10166, "per-message TTL is disabled";
    counters_disabled() = 400, 10168, "message counters is disabled";
    atomic_disabled() = 400, 10174, "atomic publish is disabled";
    schedules_disabled() = 400, 10188, "message schedules is disabled";
    subject_sequence_missing() = 400, 10193, "missing sequence for expected last sequence per subject";
    batches_disabled() = 400, 10205, "batch publish is disabled";
    scheduler_invalid() = 400, 10212, "message schedules invalid scheduler";
    source_header_not_allowed() = 400, 10227, "message stream source header is not allowed";
    stream_sealed() = 400, 10109, "invalid operation on sealed stream";
    transform_source_invalid(cause) = 400, 10155, "stream transform source: {cause}";
    transform_destination_invalid(cause) = 400, 10156, "stream transform: {cause}";
    guard_overtaken() = 400, 10164, "wrong last sequence";
    id_repeated_in_batch() = 400, 10201, "atomic publish batch contains duplicate message id";
    increment_missing() = 400, 10169, "message counter increment is missing";
    increment_has_payload() = 400, 10170, "message counter has payload";
    increment_invalid() = 400, 10171, "message counter increment is invalid";
    counter_broken() = 400, 10172, "message counter is broken";
    schedule_pattern_invalid() = 400, 10189, "message schedules pattern is invalid";
    schedule_target_invalid() = 400, 10190, "message schedules target is invalid";
    schedule_ttl_invalid() = 400, 10191, "message schedules invalid per-message TTL";
    schedule_rollup_invalid() = 400, 10192, "message schedules invalid rollup";
    schedule_source_invalid() = 400, 10203, "message schedules source is invalid";
    schedule_zone_invalid() = 400, 10223, "message schedules time zone is invalid";

    // Consumers.
    consumer_create_failed(cause) = 500, 10012, "{cause}";
    consumer_name_in_use() = 400, 10013, "consumer name already in use";
    consumer_not_found() = 404, 10014, "consumer not found";
    durable_mismatch() = 400, 10017, "consumer name in subject does not match durable name in request";
    durable_not_set() = 400, 10018, "consumer expected to be durable but a durable name was not set";
    ephemeral_with_durable() = 400, 10020, "consumer expected to be ephemeral but a durable name was set in request";
    consumer_name_too_long(max) = 400, 10102, "consumer name is too long, maximum allowed is {max}";
    consumer_name_has_separators() = 400, 10127, "Consumer name can not contain path separators";
    filter_mismatch() = 400, 10131, "Consumer create request did not match filtered subject from create subject";
    durable_and_name_differ() = 400, 10132, "Consumer Durable and Name have to be equal if both are provided";
    filters_in_subject() = 400, 10137, "consumer with multiple subject filters cannot use subject based API";
    consumer_already_exists() = 400, 10148, "consumer already exists";
    consumer_does_not_exist() = 400, 10149, "consumer does not exist";

    // Consumers' settings.
    deliver_to_wildcards() = 400, 10079, "consumer deliver subject has wildcards";
    push_max_waiting() = 400, 10080, "consumer in push mode can not set max waiting";
    deliver_cycle() = 400, 10081, "consumer deliver subject forms a cycle";
    max_ack_pending_needs_acks() = 400, 10082, "consumer requires ack policy for max ack pending";
    small_heartbeat() = 400, 10083, "consumer idle heartbeat needs to be >= 100ms";
    pull_rate_limit() = 400, 10086, "consumer in pull mode can not have rate limit set";
    heartbeat_needs_push() = 400, 10088, "consumer idle heartbeat requires a push based consumer";
    flow_control_needs_push() = 400, 10089, "consumer flow control requires a push based consumer";
    invalid_deliver_policy(cause) = 400, 10094, "{cause}";
    invalid_sampling(cause) = 400, 10095, "failed to parse consumer sampling configuration: {cause}";
    description_too_long(max) = 400, 10107, "consumer description is too long, maximum allowed is {max}";
    flow_control_needs_heartbeats() = 400, 10108, "consumer with flow control also needs heartbeats";
    invalid_deliver_subject() = 400, 10112, "invalid push consumer deliver subject";
    small_max_expires() = 400, 10115, "consumer max request expires needs to be >= 1ms";
    backoff_too_long() = 400, 10116, "max deliver is required to be > length of backoff values";
    max_ack_pending_exceeded(limit) = 400, 10121, "consumer max ack pending exceeds system limit of {limit}";
    max_batch_exceeded(limit) = 400, 10125, "consumer max request batch exceeds server limit of {limit}";
    replicas_exceed_stream() = 400, 10126, "consumer config replica count exceeds parent stream";
    metadata_too_large(limit) = 400, 10135, "consumer metadata exceeds maximum size of {limit}";
    both_filter_settings() = 400, 10136, "consumer cannot have both FilterSubject and FilterSubjects specified";
    filters_overlap() = 400, 10138, "consumer subject filters cannot overlap";
    empty_filter() = 400, 10139, "consumer filter in FilterSubjects cannot be empty";
    inactive_threshold_exceeded(limit) = 400, 10153, "consumer inactive threshold exceeds system limit of {limit}";
    ack_wait_negative() = 400, 10183, "consumer ack wait needs to be positive";
    backoff_negative() = 400, 10184, "consumer backoff needs to be positive";

    // Work queues.
    work_queue_pull_needs_acks() = 400, 10084, "consumer in pull mode requires explicit ack policy on workqueue stream";
    work_queue_needs_explicit_acks() = 400, 10098, "workqueue stream requires explicit ack";
    work_queue_unfiltered() = 400, 10099, "multiple non-filtered consumers not allowed on workqueue stream";
    work_queue_not_unique() = 400, 10100, "filtered consumer not unique on workqueue stream";
    work_queue_needs_deliver_all() = 400, 10101, "consumer must be deliver all on workqueue stream";
}

/// Errors that share a code, and that clients tell apart by their text.
impl ApiError {
    pub fn max_msgs_reached() -> Self {
        Self::store_failed("maximum messages exceeded")
    }

    pub fn max_bytes_reached() -> Self {
        Self::store_failed("maximum bytes exceeded")
    }

    pub fn max_msgs_per_subject_reached() -> Self {
        Self::store_failed("maximum messages per subject exceeded")
    }

    /// The message alone is more than the store can hold.
    pub fn too_large_to_store() -> Self {
        Self::store_failed("message too large")
    }

    pub fn delete_denied() -> Self {
        Self::message_delete_failed("message delete not permitted")
    }

    pub fn purge_denied() -> Self {
        Self::purge_failed("stream purge not permitted")
    }
}

/// Fails with `error` if a rule `is_broken`.
pub(super) fn refuse_if(is_broken: bool, error: impl FnOnce() -> ApiError) -> Result<(), ApiError> {
    if is_broken { Err(error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_lands_in_the_description() {
        assert_eq!(
            serde_json::to_string(&ApiError::sequence_not_found(7)).unwrap(),
            r#"{"code":400,"err_code":10043,"description":"sequence 7 not found"}"#
        );
    }
}
