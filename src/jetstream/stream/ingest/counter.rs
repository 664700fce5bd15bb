//! Counters: each subject's last message holds its exact total, so a total is as durable as that message.
//!
//! A message from a source holds that source's total. The stream adds the change since the last that it saw, which it
//! keeps in a header, so a message that it misses or gets twice does not spoil the sum.

use std::collections::BTreeMap;

use num_bigint::BigInt;
use serde::Deserialize;

use super::Draft;
use crate::jetstream::api::message::directives::{self, Directives};
use crate::jetstream::api::message::headers;
use crate::jetstream::api::{ApiError, PublishHeaders, StreamConfig};
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::store::{Content, Store};

/// The digits of an increment and of a total. The time that a conversion takes grows with the square of this.
const DIGITS_MAX: usize = 10_000;
const SOURCES: &str = "Nats-Counter-Sources";
/// What an increment is charged, and what each byte of its total and its sources is.
const COST: u32 = 600;
const COST_PER_BYTE: u32 = 20;

/// The last total of each stream's subjects.
type Sources = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Clone, Default)]
pub struct Total {
    value: BigInt,
    pub text: String,
    /// The value of the header, or nothing.
    sources: Vec<u8>,
}

/// An optional sign and then digits.
fn parse_integer(text: &[u8]) -> Option<BigInt> {
    let digits = text.strip_prefix(b"+").or(text.strip_prefix(b"-")).unwrap_or(text);
    let is_integer = (1..=DIGITS_MAX).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_integer.then(|| BigInt::parse_bytes(text, 10))?
}

fn value_in(payload: &[u8]) -> Result<BigInt, ApiError> {
    #[derive(Deserialize)]
    struct Body {
        val: String,
    }
    let body = serde_json::from_slice::<Body>(payload).ok();
    body.and_then(|body| parse_integer(body.val.as_bytes())).ok_or_else(ApiError::counter_broken)
}

impl Total {
    /// Takes in a source's total, and returns by how much that has changed. `origin` is a `Nats-Stream-Source`.
    fn follow_source(&mut self, origin: &[u8], subject: &[u8], value: &BigInt) -> Result<BigInt, ApiError> {
        let mut sources = match &self.sources[..] {
            [] => Sources::new(),
            json => serde_json::from_slice(json).map_err(|_| ApiError::counter_broken())?,
        };
        let field = |index| origin.split(|&byte| byte == b' ').nth(index);
        let [stream, subject] =
            [field(0).unwrap_or_default(), field(4).unwrap_or(subject)].map(|it| String::from_utf8_lossy(it).into());
        let before = sources.entry(stream).or_default().insert(subject, value.to_string());
        self.sources = serde_json::to_vec(&sources).expect("every key is a string");
        Ok(value - before.and_then(|text| parse_integer(text.as_bytes())).unwrap_or_default())
    }

    /// The total that a subject's last message holds.
    pub fn read(content: &Content<'_>) -> Result<Self, ApiError> {
        let sources = headers::find(content.headers, SOURCES.as_bytes()).unwrap_or_default().to_vec();
        Ok(Self { value: value_in(content.payload)?, text: String::new(), sources })
    }

    /// Adds a draft's increment, and makes the draft hold the new total. `origin` is its `Nats-Stream-Source`.
    pub fn add(
        mut self,
        store: &Store,
        draft: &mut Draft<'_>,
        increment: &[u8],
        origin: Option<&[u8]>,
    ) -> Result<(), CommandError> {
        let change = match origin {
            None => parse_integer(increment).ok_or_else(ApiError::increment_invalid)?,
            Some(origin) => {
                let change = self.follow_source(origin, &draft.subject, &value_in(&draft.payload)?)?;
                draft.set_header(directives::INCREMENT, change.to_string().as_bytes());
                change
            }
        };
        self.value += change;
        self.text = self.value.to_string();
        store.charge(COST + COST_PER_BYTE * (self.text.len() + self.sources.len()) as u32);
        refuse_if(self.text.trim_start_matches('-').len() > DIGITS_MAX, ApiError::message_too_large)?;
        if !self.sources.is_empty() {
            draft.set_header(SOURCES, &self.sources);
        }
        draft.payload = [br#"{"val":""#, self.text.as_bytes(), br#""}"#].concat().into();
        draft.consequences.total = Some(self);
        Ok(())
    }
}

/// Whether a publisher may send this increment, if the message is one.
pub fn check_increment(
    config: &StreamConfig,
    payload: &[u8],
    guards: &PublishHeaders<'_>,
    asked: &Directives<'_>,
) -> Result<(), CommandError> {
    let Some(increment) = asked.increment else { return Ok(()) };
    refuse_if(parse_integer(increment).is_none(), ApiError::increment_invalid)?;
    refuse_if(!config.allow_msg_counter, ApiError::counters_disabled)?;
    refuse_if(!payload.is_empty(), ApiError::increment_has_payload)?;
    refuse_if(asked.rollup.is_some() || guards.expects_anything(), ApiError::increment_invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integer_is_a_sign_and_digits_of_a_bounded_number() {
        assert_eq!(["+007", "-7"].map(|text| parse_integer(text.as_bytes())), [Some(7.into()), Some((-7).into())]);
        for text in ["", "+", "-+1", "1_000", "1.5", "1 ", "0x1", &"9".repeat(DIGITS_MAX + 1)] {
            assert_eq!(parse_integer(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn a_source_counts_for_the_change_in_its_own_total() {
        let mut total = Total::default();
        for (origin, value, change) in [("A 1 > > a.x", 5, 5), ("B 1", 2, 2), ("A 9 > > a.x", 3, -2), ("B 1", 2, 0)] {
            assert_eq!(total.follow_source(origin.as_bytes(), b"all", &value.into()), Ok(change.into()));
        }
        assert_eq!(total.sources, br#"{"A":{"a.x":"3"},"B":{"all":"2"}}"#);
    }
}
