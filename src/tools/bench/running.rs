//! A server that was running before the rig, and that may hold other people's streams.
//!
//! A JetStream load makes streams under random names and deletes only those, and a server refuses a stream whose
//! subjects overlap another's. Any other load is refused here if a stream would store its messages.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::BenchError;
use super::scenario::Scenario;
use crate::base::text::printable;
use crate::tools::client::{ClientError, Connection, ServerInfo, ServerUrl, Tls, parse_answer};

/// The name of a run's stream is this and a random id.
const OWN_STREAM_PREFIX: &str = "bench-";
const OWN_STREAM_ID_BYTES: usize = 8;

/// What a running server says of itself.
#[derive(Clone)]
pub struct Survey {
    pub info: ServerInfo,
    /// False if the login may not list streams.
    pub streams_checked: bool,
}

#[derive(Deserialize)]
struct StreamList {
    total: usize,
    streams: Option<Vec<StreamInfo>>,
}

#[derive(Deserialize)]
struct StreamInfo {
    config: StreamConfig,
}

#[derive(Deserialize)]
struct StreamConfig {
    name: String,
    #[serde(default)]
    subjects: Vec<String>,
}

impl StreamConfig {
    /// Whether another run made it. Such a stream listens only under its id, where no other load publishes.
    fn is_of_a_run(&self) -> bool {
        let id = self.name.strip_prefix(OWN_STREAM_PREFIX).and_then(|rest| rest.get(..OWN_STREAM_ID_BYTES));
        id.is_some_and(|id| self.subjects.iter().all(|subject| subject.contains(&format!(".{id}"))))
    }
}

/// Connects, and fails if one of the server's streams would store the messages of any of `scenarios`.
pub fn survey(url: &ServerUrl, tls: &Tls, timeout: Duration, scenarios: &[Scenario]) -> Result<Survey, BenchError> {
    let failed = |source| BenchError::Server { url: Box::new(url.clone()), source };
    let mut connection = Connection::open(url, tls, "corelay bench", timeout).map_err(failed)?;
    let mut survey = Survey { info: connection.info().clone(), streams_checked: true };
    let core_loads = scenarios.iter().filter(|scenario| survey.info.jetstream && !scenario.kind.is_jetstream());
    let mut prefixes: Vec<_> = core_loads.map(|scenario| &scenario.prefix).collect();
    prefixes.sort();
    prefixes.dedup();
    for prefix in prefixes {
        for filter in [format!("{prefix}.>"), format!("_INBOX.{prefix}.>")] {
            let StreamList { total, streams } = match streams_on(&mut connection, prefix, &filter) {
                Ok(list) => list,
                // The account has no JetStream.
                Err(ClientError::NoResponders | ClientError::Refused { code: 10039 | 10076, .. }) => continue,
                Err(_) => return Ok(Survey { streams_checked: false, ..survey }),
            };
            let streams = streams.unwrap_or_default();
            if let Some(StreamInfo { config }) = streams.iter().find(|stream| !stream.config.is_of_a_run()) {
                let name = printable(config.name.as_bytes());
                return Err(BenchError::Input(format!(
                    "{url}: its stream {name} listens under {filter}, and could store the rig's messages; choose \
                     another --prefix"
                )));
            }
            survey.streams_checked &= streams.len() >= total;
        }
    }
    Ok(survey)
}

/// The first page of the streams whose subjects overlap `filter`.
fn streams_on(connection: &mut Connection, prefix: &str, filter: &str) -> Result<StreamList, ClientError> {
    let inbox = format!("_INBOX.{prefix}.streams.{:016x}", fastrand::u64(..));
    connection.round_trip(format!("SUB {inbox} {inbox}\r\n").as_bytes())?;
    let request = json!({ "subject": filter }).to_string();
    parse_answer(&connection.request(b"$JS.API.STREAM.LIST", inbox.as_bytes(), b"", request.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_alone_does_not_make_a_stream_the_rigs() {
        let is_of_a_run = |name: &str, subject: &str| {
            StreamConfig { name: name.into(), subjects: vec![subject.into()] }.is_of_a_run()
        };
        assert!(is_of_a_run("bench-a1B2c3D4", "bench.a1B2c3D4.>"));
        assert!(!is_of_a_run("bench-whatever", "bench.>") && !is_of_a_run("benchstream", "bench.stream"));
    }
}
