//! The reply subjects that `allow_responses` has opened to one connection.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use hashbrown::HashMap;

use crate::config::ResponseAllowance;

/// At least this many of the latest unanswered requests are remembered, and at most twice as many.
const REMEMBERED_MIN: usize = 1 << 17;

/// A subject is kept as its SipHash under a secret key, so that noting one allocates nothing.
#[derive(Default)]
pub struct OpenReplies {
    recent: HashMap<u64, Opened>,
    older: HashMap<u64, Opened>,
    recent_since: Option<Instant>,
    hasher: RandomState,
}

#[derive(Clone, Copy)]
struct Opened {
    at: Instant,
    responses: u32,
}

impl OpenReplies {
    pub fn open(&mut self, now: Instant, reply: &[u8], allowance: ResponseAllowance) {
        let since = *self.recent_since.get_or_insert(now);
        if self.recent.len() >= REMEMBERED_MIN || has_expired(since, now, allowance) {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
            self.recent_since = Some(now);
        }
        let key = self.hasher.hash_one(reply);
        self.older.remove(&key);
        self.recent.insert(key, Opened { at: now, responses: 0 });
    }

    /// Whether one more response may go to this subject, which is then counted.
    pub fn spend(&mut self, now: Instant, subject: &[u8], allowance: ResponseAllowance) -> bool {
        let key = self.hasher.hash_one(subject);
        let table = if self.recent.contains_key(&key) { &mut self.recent } else { &mut self.older };
        let Some(opened) = table.get_mut(&key) else { return false };
        opened.responses = opened.responses.saturating_add(1);
        let is_late = has_expired(opened.at, now, allowance);
        if is_late || allowance.messages_max.is_some_and(|max| opened.responses >= max) {
            table.remove(&key);
        }
        !is_late
    }
}

fn has_expired(at: Instant, now: Instant, allowance: ResponseAllowance) -> bool {
    allowance.expires_after.is_some_and(|after| now.saturating_duration_since(at) > after)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const TWICE: ResponseAllowance = ResponseAllowance { messages_max: Some(2), expires_after: Some(SECOND) };

    #[test]
    fn a_reply_is_open_for_its_count_and_its_time() {
        let (mut replies, start) = (OpenReplies::default(), Instant::now());
        replies.open(start, b"late", TWICE);
        replies.open(start + SECOND, b"a", TWICE);
        let later = start + SECOND * 3 / 2;
        replies.open(later, b"b", TWICE);
        let spent = [&b"a"[..], b"a", b"a", b"late", b"b", b"c"].map(|subject| replies.spend(later, subject, TWICE));
        assert_eq!(spent, [true, true, false, false, true, false]);
    }
}
