//! Where the sources of an imported stream resume. None is set beyond a message that the stream has yet to get.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{StandaloneError, StandaloneStream};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::message::headers;
use crate::jetstream::api::message::source_wire::{Label, SOURCE_HEADER};
use crate::jetstream::api::stream::source::Source;
use crate::store::{Access, cost};

/// The last message of a source that the stream holds.
#[derive(Clone, Copy)]
struct LastSourced {
    seq: StreamSeq,
    origin_seq: u64,
}

/// What the headers of a stream's messages say, from some sequence on.
#[derive(Default)]
struct SourcedMessages {
    /// The last message of each source, by the text of its label. Only the stream's own sources have entries.
    by_label: BTreeMap<String, Option<LastSourced>>,
    /// The last sequence that has no message.
    last_gap: StreamSeq,
}

impl SourcedMessages {
    fn of(&self, label: &Label) -> Option<LastSourced> {
        [label.text(), label.origin.clone()].iter().filter_map(|text| self.by_label[text]).max_by_key(|it| it.seq)
    }
}

/// nats-server before 2.10 names only the origin.
fn read_label(block: &[u8]) -> Option<(String, u64)> {
    Label::parse(block).map(|(label, seq)| (label.text(), seq)).or_else(|| {
        let (origin, seq) = str::from_utf8(headers::find(block, SOURCE_HEADER.as_bytes())?).ok()?.split_once(' ')?;
        Some((origin.into(), seq.parse().ok()?))
    })
}

impl StandaloneStream<'_> {
    /// `reported` has the `sources` of a stream's info, if that gives positions, and the last sequence at that time.
    /// Later messages give theirs in their headers. Returns the origins whose positions may be further on than is known.
    pub fn set_positions(&mut self, reported: Option<(&[Value], StreamSeq)>) -> Result<Vec<String>, StandaloneError> {
        let config = Arc::clone(self.state.config());
        let (infos, reported_until) = reported.unwrap_or((&[], StreamSeq(config.first_seq).previous()));
        let sourced = self.read_sourced_messages(&config.sources, reported_until.next())?;
        // The info names no consumer.
        let key_of = |source: Source| Source { consumer: None, ..source }.label().key();
        let position = |info: &Value| Some((key_of(Source::deserialize(info).ok()?), info["seq"].as_u64()?));
        let positions: BTreeMap<_, _> = infos.iter().filter_map(position).collect();
        let mut uncertain = Vec::new();
        let mut loaded = Vec::new();
        for source in &config.sources {
            let label = source.label();
            let last_sourced = sourced.of(&label);
            let seq = last_sourced.map(|it| it.origin_seq).or_else(|| positions.get(&key_of(source.clone())).copied());
            loaded.push((label.key(), seq.unwrap_or(0)));
            if reported.is_none() && sourced.last_gap > last_sourced.map_or(StreamSeq::NONE, |it| it.seq) {
                uncertain.push(source.name.clone());
            }
        }
        self.state.import_positions(loaded);
        Ok(uncertain)
    }

    fn read_sourced_messages(
        &mut self,
        sources: &[Source],
        mut next: StreamSeq,
    ) -> Result<SourcedMessages, StandaloneError> {
        let texts = sources.iter().map(Source::label).flat_map(|label| [label.text(), label.origin]);
        let mut sourced =
            SourcedMessages { by_label: texts.map(|text| (text, None)).collect(), ..SourcedMessages::default() };
        if sources.is_empty() {
            return Ok(sourced);
        }
        self.finish(|Self { state, .. }| {
            while let Some(found) = state.store().first_from(next)? {
                state.store().spend(cost::BLOCK)?;
                let stored =
                    if found.entry.has_headers() { state.store().read(&found, Access::InOrder)? } else { None };
                let seq = found.entry.seq;
                if let Some((text, origin_seq)) = stored.and_then(|stored| read_label(stored.content.headers))
                    && let Some(last) = sourced.by_label.get_mut(&text)
                {
                    *last = Some(LastSourced { seq, origin_seq });
                }
                if seq > next {
                    sourced.last_gap = seq.previous();
                }
                next = seq.next();
            }
            Ok(())
        })?;
        if next <= self.totals().last_seq {
            sourced.last_gap = self.totals().last_seq;
        }
        Ok(sourced)
    }
}
