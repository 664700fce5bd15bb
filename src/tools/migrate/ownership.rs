//! Whether a stream here is an import's to change. One that holds anything which the source never had is not.

use std::collections::{BTreeMap, BTreeSet};

use super::source::StreamInfo;
use crate::jetstream::standalone::StandaloneStream;

const ADVICE: &str = "to replace it, delete it on corelay and import again";

/// What earlier imports have called this source. A stream that was created in the same nanosecond is the same stream,
/// so it gives away another address of the server.
pub fn names_of_source(
    identity: &str,
    here: &[StandaloneStream<'_>],
    there: &BTreeMap<String, Option<StreamInfo>>,
) -> BTreeSet<String> {
    let is_same = |stream: &&StandaloneStream<'_>| matches!(there.get(&stream.config().name), Some(Some(info)) if info.created == stream.created());
    let proven = here.iter().filter(is_same).filter_map(StandaloneStream::provenance);
    proven.map(|provenance| provenance.source.clone()).chain([identity.into()]).collect()
}

pub fn came_from(stream: &StandaloneStream<'_>, source_names: &BTreeSet<String>) -> bool {
    stream.provenance().is_some_and(|provenance| source_names.contains(&provenance.source))
}

/// Says why the stream must stay as it is. `there` is the source's of its name.
pub fn check(
    stream: &StandaloneStream<'_>,
    there: Option<&StreamInfo>,
    source_names: &BTreeSet<String>,
) -> Result<(), String> {
    let provenance = stream.provenance().ok_or(format!("a stream of this name was made on corelay; {ADVICE}"))?;
    if !came_from(stream, source_names) {
        return Err(format!("a stream of this name was imported from {}; {ADVICE}", provenance.source));
    }
    let last_seq = stream.totals().last_seq.0;
    if let Some((imported, _)) = provenance.left_with.filter(|&(imported, _)| imported != last_seq) {
        let first = imported + 1;
        return Err(format!(
            "it has stored messages on corelay since its import (sequences {first} to {last_seq}); {ADVICE}"
        ));
    }
    if there.is_none_or(|info| info.created != stream.created()) { check_disposable(stream) } else { Ok(()) }
}

/// The names of the consumers that no import made.
pub fn own_consumers(stream: &StandaloneStream<'_>) -> BTreeSet<String> {
    let imported: BTreeSet<_> = stream.provenance().into_iter().flat_map(|it| &it.consumers).collect();
    stream.consumers().filter(|view| !imported.contains(&view.created.0)).map(|view| view.config.name.clone()).collect()
}

/// For a copy that would have to go, or to begin again.
pub fn check_disposable(stream: &StandaloneStream<'_>) -> Result<(), String> {
    own_consumers(stream).first().map_or(Ok(()), |name| {
        Err(format!(
            "the copy no longer matches the source, but has the consumer {name} that was made on corelay; {ADVICE}"
        ))
    })
}
