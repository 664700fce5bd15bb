//! Finds the one message that a get asks for.

use crate::base::ids::StreamSeq;
use crate::jetstream::api::Lookup;
use crate::jetstream::api::response::StoredMessage;
use crate::jetstream::stream::stage::Stage;
use crate::store::{Access, Filter, Found, Store, Wait};
use crate::subject;

/// The message may yet turn out to be damaged when it is read.
pub fn search(store: &mut Store, stage: &mut Stage, lookup: &Lookup) -> Result<Option<Found>, Wait> {
    match lookup {
        Lookup::Malformed => Ok(None),
        Lookup::Seq(seq) => store.find(StreamSeq(*seq)),
        Lookup::Last { filter } if subject::is_valid_literal(filter.as_bytes()) => last_on(store, filter.as_bytes()),
        Lookup::Last { filter } => {
            let seq = stage.last_matching(store, &Filter::new([filter]))?;
            store.find(seq)
        }
        Lookup::Next { seq, filter } => stage.next_matching(store, StreamSeq(*seq), &Filter::new([filter])),
        Lookup::Since { time, filter } => {
            let from = store.seq_from_time(*time)?;
            stage.next_matching(store, from, &Filter::new(filter.as_ref()))
        }
    }
}

/// The last message on one subject.
#[inline]
pub fn last_on(store: &mut Store, subject: &[u8]) -> Result<Option<Found>, Wait> {
    store.find_subject(subject).map_or(Ok(None), |id| store.last_of(id))
}

/// The caller has just read the message, so it is whole and in memory.
pub fn stored_message<'a>(store: &'a Store, found: &Found, no_headers: bool) -> StoredMessage<'a> {
    let stored = store.read(found, Access::Single).ok().flatten().expect("the message was just read");
    let (content, time) = (stored.content, stored.time);
    let headers = if no_headers { b"" } else { content.headers };
    StoredMessage { subject: content.subject, seq: stored.seq.0, headers, payload: content.payload, time }
}
