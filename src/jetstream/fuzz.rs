//! What the fuzzers run on JetStream's readers of outside bytes: those of requests, and those of notes.

use std::fmt::Debug;
use std::sync::LazyLock;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::api::message::directives::{Directives, Rollup, Ttl};
use super::api::message::{direct, headers};
use super::api::{
    Ack, AckSubject, ApiError, Body, ConsumerConfig, ConsumerDefaults, Lookup, Pattern, PubAck, PublishHeaders,
    PullRequest, Request, StreamConfig, StreamDefaults,
};
pub use super::archive::fuzz::assert_archives_are_read_soundly;
use super::consumer::Progress;
use super::stream::RecoveredStream;
use crate::base::time::{SECOND, Timestamp};
use crate::store::fuzz::{FOLDER, stream_with_notes};
use crate::store::{Put, Reader};
use crate::subject::is_valid_filter;

static STREAM: LazyLock<StreamConfig> = LazyLock::new(|| {
    let config = StreamConfig { name: "S".into(), subjects: vec!["s.>".into()], ..StreamConfig::default() };
    config.checked(&StreamDefaults::default(), false).expect("it is valid")
});

/// What follows `$JS.API.`, a payload and a header block, with a NUL byte between them.
///
/// A refusal is well-formed. A config that is taken comes back from the disk the same, and is taken again unchanged.
pub fn assert_requests_are_judged_soundly(input: &[u8]) {
    let mut parts = input.splitn(3, |&byte| byte == 0);
    let [endpoint, payload, block] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let subject = [b"$JS.API.", endpoint].concat();
    for is_strict in [false, true] {
        if let Some(Err(error)) = Request::parse(&subject, block, payload, is_strict).map(|it| it.body.and_then(judge))
        {
            assert_is_well_formed(&error);
        }
    }
    match direct::parse(&subject, block, payload) {
        Ok(direct::DirectGet::One(get)) => assert_is_valid(&get.lookup),
        Ok(direct::DirectGet::Last(wanted)) => assert!(crate::subject::is_valid_literal(wanted)),
        Ok(direct::DirectGet::Many(batch)) => assert!(batch.count > 0 && batch.bytes_max > 0),
        Err(status) => assert_is_status(status),
    }
    pull(block, payload);
    if let Some(Ack::Next { pull: request }) = Ack::parse(payload) {
        pull(b"", request);
    }
    if let Some(numbers) = AckSubject::parse(endpoint) {
        let mut written = Vec::new();
        numbers.write(&mut written);
        assert_eq!(AckSubject::parse(&written), Some(numbers));
    }
    publish(block);
}

fn judge(body: Body) -> Result<(), ApiError> {
    match body {
        Body::StreamCreate { config, pedantic } | Body::StreamUpdate { config, pedantic } => {
            assert_is_settled(*config, |config| config.checked(&StreamDefaults::default(), pedantic))
        }
        Body::ConsumerCreate { config, pedantic, .. } => {
            assert_is_settled(*config, |it| it.checked(&STREAM, &ConsumerDefaults::default(), pedantic))
        }
        Body::MessageGet(get) => {
            assert_is_valid(&get.lookup);
            Ok(())
        }
        _ => Ok(()),
    }
}

fn assert_is_settled<T>(config: T, check: impl Fn(T) -> Result<T, ApiError>) -> Result<(), ApiError>
where
    T: Serialize + DeserializeOwned + PartialEq + Debug,
{
    let config = check(config)?;
    let stored: T =
        serde_json::from_slice(&serde_json::to_vec(&config).expect("it serializes")).expect("it reads back");
    assert_eq!(stored, config);
    assert_eq!(check(stored), Ok(config));
    Ok(())
}

fn assert_is_valid(lookup: &Lookup) {
    if let Lookup::Last { filter } | Lookup::Next { filter, .. } | Lookup::Since { filter: Some(filter), .. } = lookup {
        assert!(is_valid_filter(filter.as_bytes()), "{filter:?}");
    }
}

fn assert_is_well_formed(error: &ApiError) {
    let mut answer = Vec::new();
    PubAck::new("S").write_error(&mut answer, error);
    let answer: serde_json::Value = serde_json::from_slice(&answer).expect("it is JSON");
    assert!(answer["error"]["description"].as_str().is_some_and(|text| !text.is_empty()) && error.err_code >= 10_000);
}

fn assert_is_status(block: &[u8]) {
    let line = block.strip_prefix(b"NATS/1.0 ").and_then(|rest| rest.strip_suffix(b"\r\n\r\n"));
    assert!(line.is_some_and(|line| !line.contains(&b'\n')), "{}", block.escape_ascii());
}

fn pull(block: &[u8], payload: &[u8]) {
    match PullRequest::parse(block, payload, &ConsumerConfig { max_batch: 500, ..ConsumerConfig::default() }) {
        Ok(pull) => assert!((1..=500).contains(&pull.batch) && pull.idle_heartbeat <= pull.expires, "{pull:?}"),
        Err(refusal) => {
            let mut status = Vec::new();
            refusal.write(&mut status);
            assert_is_status(&status);
        }
    }
}

/// Rewriting a block for the store keeps all that steers the publish, and is needed once.
fn publish(block: &[u8]) {
    let (scanned, mut stored) = (PublishHeaders::scan(block, true), Vec::new());
    let asked = Directives::scan(block);
    asked.rollup.and_then(|value| Rollup::parse(value).err()).iter().for_each(assert_is_well_formed);
    asked.ttl.and_then(Ttl::parse).inspect(|ttl| assert!(ttl.deadline(Timestamp::ZERO) >= Timestamp::ZERO + SECOND));
    if let Some(pattern) = asked.schedule.and_then(|text| Pattern::parse(text, None)) {
        let now = Timestamp::ZERO + SECOND;
        pattern.next(now, now).inspect(|&next| assert!(next > now || !pattern.repeats()));
    }
    headers::write_stored(&mut stored, block);
    let mut rescanned = PublishHeaders::scan(&stored, true);
    assert!(!std::mem::replace(&mut rescanned.needs_rewrite, scanned.needs_rewrite));
    assert_eq!(rescanned, scanned);
}

/// Notes, each after its length, that follow those of a stream and of a consumer named `C`; and the whole as a consumer's
/// progress. Progress that can be read is written in a form that reads back the same.
pub fn assert_notes_are_read_soundly(input: &[u8]) {
    let (mut stream, mut consumer, mut reader) = (vec![1, 0], vec![2, 0, 0], Reader(input));
    stream.put_bytes(&serde_json::to_vec(&*STREAM).expect("it serializes"));
    consumer.put_bytes(br#"{"name":"C"}"#);
    Progress::default().write(&mut consumer, true);
    let notes: Vec<_> =
        [stream, consumer].into_iter().chain(std::iter::from_fn(|| reader.bytes().map(Vec::from))).collect();
    let has_only_ours = notes.len() == 2;
    assert!(RecoveredStream::read(&stream_with_notes(notes), FOLDER).is_ok() || !has_only_ours);

    let rewritten = |note: &[u8]| {
        let (mut progress, mut out) = (Progress::default(), Vec::new());
        progress.read(&mut Reader(note))?;
        assert_eq!(progress.pending().iter_from(Default::default()).count(), progress.pending().len());
        progress.write(&mut out, true);
        Some(out)
    };
    // The first pass settles a message that the input gives two fates.
    if let Some(settled) = rewritten(input).map(|once| rewritten(&once).expect("it was just written")) {
        assert_eq!(rewritten(&settled), Some(settled));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_notes_and_archives_with_random_changes_are_read_soundly() {
        let requests: [&[u8]; 3] = [
            b"STREAM.CREATE.S\0{\"name\":\"S\",\"subjects\":[\"s.>\"],\"max_age\":5000000000}",
            b"CONSUMER.CREATE.S.C\0{\"stream_name\":\"S\",\"config\":{\"name\":\"C\",\"max_deliver\":3}}",
            b"DIRECT.GET.S\0{\"seq\":1,\"batch\":10}\0NATS/1.0\r\nNats-TTL: 5s\r\n\r\n",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for request in requests.iter().cycle().take(300) {
            let mut input = request.to_vec();
            let at = rng.usize(..input.len());
            input[at] = rng.u8(..128);
            assert_requests_are_judged_soundly(&input);
            let noise: Vec<u8> = (0..rng.usize(..40)).map(|_| rng.u8(..12)).collect();
            assert_notes_are_read_soundly(&noise);
            assert_archives_are_read_soundly(&noise);
        }
    }
}
