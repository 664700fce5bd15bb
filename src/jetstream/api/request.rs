//! Requests to the API. Whatever is wrong with one is found here first: nats-server too judges a body before it looks
//! for the stream.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::consumer::admission::ConsumerAction;
use super::consumer::config::ConsumerConfig;
use super::consumer::control::Control;
use super::endpoint::{Endpoint, Verb};
use super::errors::{ApiError, refuse_if};
use super::stream::config::StreamConfig;
use super::stream::transfer::{RestoreRequest, SnapshotRequest};
use super::{json, level, names};
use crate::base::time::Timestamp;

#[derive(Debug)]
pub struct Request {
    pub endpoint: &'static Endpoint,
    /// The name in the subject, or empty. It need not be valid, since no lookup finds one that is not.
    pub consumer: String,
    pub body: Result<Body, ApiError>,
}

/// Configs agree with the subject, but have yet to be `checked`. Filters are valid.
#[derive(Debug, Clone, PartialEq)]
pub enum Body {
    AccountInfo,
    AccountPurge,
    StreamCreate { config: Box<StreamConfig>, pedantic: bool },
    StreamUpdate { config: Box<StreamConfig>, pedantic: bool },
    StreamDelete,
    StreamNames { offset: usize, subject: Option<String> },
    StreamList { offset: usize, subject: Option<String> },
    StreamInfo(StreamQuery),
    StreamPurge(Purge),
    StreamSnapshot(SnapshotRequest),
    StreamRestore(Box<StreamConfig>),
    MessageGet(Get),
    MessageDelete { seq: u64, erase: bool },
    ConsumerCreate { config: Box<ConsumerConfig>, action: ConsumerAction, pedantic: bool },
    ConsumerDelete,
    ConsumerInfo,
    ConsumerControl(Control),
    ConsumerNames { offset: usize },
    ConsumerList { offset: usize },
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct StreamQuery {
    pub deleted_details: bool,
    pub subjects_filter: Option<String>,
    /// Into the sorted subjects that match the filter.
    pub offset: usize,
}

/// At most one of `before_seq` and `keep` is set.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Purge {
    pub filter: Option<String>,
    pub before_seq: Option<u64>,
    pub keep: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Get {
    pub lookup: Lookup,
    /// Leaves every header out of the answer.
    pub no_headers: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Lookup {
    Seq(u64),
    /// The last message that matches.
    Last {
        filter: String,
    },
    /// The first message at or after `seq` that matches.
    Next {
        seq: u64,
        filter: String,
    },
    /// The first message stored at or after `time` that matches.
    Since {
        time: Timestamp,
        filter: Option<String>,
    },
    /// Its filter is not valid, and so matches nothing. Clients report an empty key as not found only on that answer.
    Malformed,
}

impl Request {
    /// `None` if the subject is not an endpoint's. Unknown fields are refused if `is_strict`.
    pub fn parse(subject: &[u8], headers: &[u8], payload: &[u8], is_strict: bool) -> Option<Self> {
        let endpoint = Endpoint::find(subject)?;
        let [stream, consumer, filter] = endpoint.names(subject).map(|name| String::from_utf8_lossy(name).into_owned());
        let reader = Reader { stream: &stream, consumer: &consumer, filter: &filter, payload, is_strict };
        let body = level::check_required_level(headers)
            .and_then(|()| refuse_if(str::from_utf8(subject).is_err(), ApiError::bad_request))
            .and_then(|()| reader.body(endpoint.verb));
        Some(Self { endpoint, consumer, body })
    }
}

struct Reader<'a> {
    stream: &'a str,
    consumer: &'a str,
    filter: &'a str,
    payload: &'a [u8],
    is_strict: bool,
}

/// Declares the fields of a body, all of them optional.
macro_rules! fields {
    ($name:ident { $($field:ident: $type:ty),* }) => {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct $name { $($field: $type),* }
    };
}

impl Reader<'_> {
    fn body(&self, verb: Verb) -> Result<Body, ApiError> {
        let bodiless = |body| refuse_if(!self.is_empty(), ApiError::not_empty_request).map(|()| body);
        match verb {
            Verb::AccountInfo => Ok(Body::AccountInfo),
            Verb::AccountPurge => Ok(Body::AccountPurge),
            Verb::StreamCreate => self.stream_create(),
            Verb::StreamUpdate => self.stream_update(),
            Verb::StreamDelete => bodiless(Body::StreamDelete),
            Verb::StreamNames => self.stream_page().map(|(offset, subject)| Body::StreamNames { offset, subject }),
            Verb::StreamList => self.stream_page().map(|(offset, subject)| Body::StreamList { offset, subject }),
            Verb::StreamInfo => self.stream_info(),
            Verb::StreamPurge => self.purge(),
            Verb::StreamSnapshot | Verb::StreamRestore if self.is_empty() => Err(ApiError::bad_request()),
            Verb::StreamSnapshot => self.decode().map(Body::StreamSnapshot),
            Verb::StreamRestore => self.decode::<RestoreRequest>()?.into_config(self.stream).map(Body::StreamRestore),
            Verb::MessageGet => self.message_get(),
            Verb::MessageDelete => self.message_delete(),
            Verb::ConsumerCreate => self.consumer_create(false),
            Verb::DurableCreate => self.consumer_create(true),
            Verb::ConsumerDelete => bodiless(Body::ConsumerDelete),
            Verb::ConsumerInfo => bodiless(Body::ConsumerInfo),
            Verb::ConsumerControl(read) => read(self.payload, self.is_strict).map(Body::ConsumerControl),
            Verb::ConsumerNames => self.consumer_page().map(|offset| Body::ConsumerNames { offset }),
            Verb::ConsumerList => self.consumer_page().map(|offset| Body::ConsumerList { offset }),
            Verb::Refuse(error) => Err(error()),
        }
    }

    fn is_empty(&self) -> bool {
        self.payload.is_empty() || matches!(json::parse(self.payload), Ok(Value::Object(members)) if members.is_empty())
    }

    fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        json::decode(self.payload, self.is_strict).map_err(ApiError::invalid_json)
    }

    /// Where a body is optional, one that does not even look like JSON counts as none.
    fn decode_optional<T: DeserializeOwned + Default>(&self) -> Result<T, ApiError> {
        if matches!(self.payload.trim_ascii_start(), [b'{' | b'[', ..]) { self.decode() } else { Ok(T::default()) }
    }

    /// The config, and the `pedantic` that stands among its fields.
    fn stream_config(&self) -> Result<(Box<StreamConfig>, bool), serde_json::Error> {
        let mut value = json::parse(self.payload)?;
        let mut pedantic = Value::Null;
        if let Value::Object(members) = &mut value {
            let key = members.keys().find(|key| key.eq_ignore_ascii_case("pedantic")).cloned();
            pedantic = key.and_then(|key| members.remove(&key)).unwrap_or_default();
        }
        Ok((json::convert(value, self.is_strict)?, json::convert(pedantic, true)?))
    }

    fn stream_create(&self) -> Result<Body, ApiError> {
        let (config, pedantic) = self.stream_config().map_err(ApiError::invalid_json)?;
        refuse_if(config.name != self.stream, ApiError::stream_mismatch)?;
        refuse_if(names::has_path_separator(self.stream), ApiError::stream_name_has_separators)?;
        refuse_if(config.sealed, || ApiError::invalid_config("stream configuration for create can not be sealed"))?;
        Ok(Body::StreamCreate { config, pedantic })
    }

    fn stream_update(&self) -> Result<Body, ApiError> {
        let (config, pedantic) = self.stream_config().map_err(ApiError::invalid_json)?;
        config.check_name()?;
        refuse_if(config.name != self.stream, ApiError::stream_mismatch)?;
        Ok(Body::StreamUpdate { config, pedantic })
    }

    fn stream_page(&self) -> Result<(usize, Option<String>), ApiError> {
        fields!(Fields { offset: i64, subject: String });
        let Fields { offset, subject } = self.decode_optional()?;
        Ok((offset.max(0) as usize, optional_filter(subject)?))
    }

    fn consumer_page(&self) -> Result<usize, ApiError> {
        fields!(Fields { offset: i64 });
        self.decode_optional().map(|Fields { offset }| offset.max(0) as usize)
    }

    fn stream_info(&self) -> Result<Body, ApiError> {
        fields!(Fields { offset: i64, deleted_details: bool, subjects_filter: String });
        let Fields { offset, deleted_details, subjects_filter } = self.decode_optional()?;
        let subjects_filter = optional_filter(subjects_filter)?;
        Ok(Body::StreamInfo(StreamQuery { deleted_details, subjects_filter, offset: offset.max(0) as usize }))
    }

    fn purge(&self) -> Result<Body, ApiError> {
        fields!(Fields { seq: u64, filter: String, keep: u64 });
        // nats-server takes a body that is not JSON for none, and purges everything.
        let Fields { seq, filter, keep } = self.decode()?;
        refuse_if(seq > 0 && keep > 0, ApiError::bad_request)?;
        let [before_seq, keep] = [seq, keep].map(|number| (number > 0).then_some(number));
        Ok(Body::StreamPurge(Purge { filter: optional_filter(filter)?, before_seq, keep }))
    }

    fn message_get(&self) -> Result<Body, ApiError> {
        let fields: GetFields = self.decode()?;
        refuse_if(fields.asks_for_many() || fields.max_bytes > 0, ApiError::bad_request)?;
        fields.into_get().map(Body::MessageGet).ok_or_else(ApiError::bad_request)
    }

    fn message_delete(&self) -> Result<Body, ApiError> {
        fields!(Fields { seq: u64, no_erase: bool });
        refuse_if(self.is_empty(), ApiError::bad_request)?;
        self.decode().map(|Fields { seq, no_erase }| Body::MessageDelete { seq, erase: !no_erase })
    }

    fn consumer_create(&self, must_be_durable: bool) -> Result<Body, ApiError> {
        fields!(Fields { stream_name: String, config: Box<ConsumerConfig>, action: ConsumerAction, pedantic: bool });
        let Fields { stream_name, mut config, action, pedantic } = self.decode()?;
        refuse_if(stream_name != self.stream, ApiError::stream_mismatch)?;
        if !self.consumer.is_empty() {
            config.name = self.consumer.into();
        }
        refuse_if(names::has_path_separator(&config.name), ApiError::consumer_name_has_separators)?;
        refuse_if(must_be_durable && !config.is_durable(), ApiError::durable_not_set)?;
        refuse_if(config.is_durable() && self.consumer.is_empty(), ApiError::ephemeral_with_durable)?;
        refuse_if(config.is_durable() && config.durable_name != self.consumer, ApiError::durable_mismatch)?;
        if !self.filter.is_empty() {
            refuse_if(!config.filter_subjects.is_empty(), ApiError::filters_in_subject)?;
            refuse_if(config.filter_subject != self.filter, ApiError::filter_mismatch)?;
        }
        refuse_if(config.num_replicas > 1, ApiError::replicas_not_supported)?;
        Ok(Body::ConsumerCreate { config, action, pedantic })
    }
}

fn optional_filter(filter: String) -> Result<Option<String>, ApiError> {
    refuse_if(!filter.is_empty() && !names::is_valid_filter(&filter), ApiError::bad_request)?;
    Ok((!filter.is_empty()).then_some(filter))
}

/// The body of a get, direct or not.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct GetFields {
    pub seq: u64,
    pub last_by_subj: String,
    pub next_by_subj: String,
    pub start_time: Option<Timestamp>,
    pub no_hdr: bool,
    pub batch: i64,
    pub max_bytes: i64,
    pub multi_last: Vec<String>,
    pub up_to_seq: u64,
    pub up_to_time: Option<Timestamp>,
}

impl GetFields {
    pub fn asks_for_many(&self) -> bool {
        self.batch != 0 || !self.multi_last.is_empty()
    }

    pub fn names_no_message(&self) -> bool {
        let names_no_subject =
            self.last_by_subj.is_empty() && self.next_by_subj.is_empty() && self.multi_last.is_empty();
        names_no_subject && self.seq == 0 && self.start_time.is_none()
    }

    /// `None` unless the fields name one message in one way.
    pub fn into_get(self) -> Option<Get> {
        let [last, next] = [self.last_by_subj, self.next_by_subj].map(|it| Some(it).filter(|it| !it.is_empty()));
        let is_malformed = last.iter().chain(&next).any(|filter| !names::is_valid_filter(filter));
        let lookup = match (self.seq, self.start_time, last, next) {
            (0, None, Some(filter), None) => Lookup::Last { filter },
            (0, Some(time), None, filter) => Lookup::Since { time, filter },
            (seq, None, None, Some(filter)) => Lookup::Next { seq, filter },
            (seq @ 1.., None, None, None) => Lookup::Seq(seq),
            _ => return None,
        };
        Some(Get { lookup: if is_malformed { Lookup::Malformed } else { lookup }, no_headers: self.no_hdr })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(endpoint: &str, payload: &str) -> Result<Body, u16> {
        let request = Request::parse(format!("$JS.API.{endpoint}").as_bytes(), b"", payload.as_bytes(), true);
        request.unwrap().body.map_err(|error| error.err_code)
    }

    #[test]
    fn bodies_become_typed() {
        let config = Box::new(StreamConfig { name: "S".into(), ..StreamConfig::default() });
        let get = |lookup| Body::MessageGet(Get { lookup, no_headers: false });
        for (endpoint, payload, expected) in [
            ("STREAM.CREATE.S", r#"{"name":"S","pedantic":true}"#, Body::StreamCreate { config, pedantic: true }),
            ("STREAM.DELETE.S", "{ }", Body::StreamDelete),
            ("STREAM.NAMES", r#"{"offset":-1,"subject":""}"#, Body::StreamNames { offset: 0, subject: None }),
            ("STREAM.INFO.S", "null", Body::StreamInfo(StreamQuery::default())),
            ("STREAM.PURGE.S", "", Body::StreamPurge(Purge::default())),
            ("STREAM.PURGE.S", r#"{"keep":2}"#, Body::StreamPurge(Purge { keep: Some(2), ..Purge::default() })),
            ("STREAM.MSG.GET.S", r#"{"seq":1,"last_by_subj":null}"#, get(Lookup::Seq(1))),
            ("STREAM.MSG.GET.S", r#"{"next_by_subj":"a"}"#, get(Lookup::Next { seq: 0, filter: "a".into() })),
            ("STREAM.MSG.DELETE.S", r#"{"seq":1}"#, Body::MessageDelete { seq: 1, erase: true }),
            ("CONSUMER.LIST.S", r#"{"offset":3}"#, Body::ConsumerList { offset: 3 }),
        ] {
            assert_eq!(parse(endpoint, payload), Ok(expected), "{endpoint} {payload}");
        }
    }

    #[test]
    fn bad_bodies_get_their_codes() {
        for (endpoint, payload, err_code) in [
            ("STREAM.CREATE.S", "{", 10025),
            ("STREAM.CREATE.S", "", 10056),
            ("STREAM.CREATE.a/b", r#"{"name":"a/b"}"#, 10128),
            ("STREAM.UPDATE.S", "{}", 10052),
            ("STREAM.DELETE.S", "x", 10038),
            ("STREAM.PURGE.S", r#"{"seq":1,"keep":1}"#, 10003),
            ("STREAM.PURGE.S", "filter=a", 10025),
            ("STREAM.MSG.GET.S", "", 10003),
            ("STREAM.MSG.GET.S", r#"{"seq":1,"last_by_subj":"a"}"#, 10003),
            ("STREAM.MSG.DELETE.S", "{}", 10003),
            ("STREAM.SNAPSHOT.S", "", 10003),
            ("STREAM.LEADER.STEPDOWN.S", "", 10010),
        ] {
            assert_eq!(parse(endpoint, payload), Err(err_code), "{endpoint} {payload}");
        }
    }

    #[test]
    fn a_consumer_must_agree_with_the_subject_and_takes_its_name_from_it() {
        for (endpoint, config, expected) in [
            ("CREATE.S", "{}", Ok("")),
            ("CREATE.S.C", r#"{"name":"other"}"#, Ok("C")),
            ("CREATE.S.C.a.*", r#"{"filter_subject":"a.*"}"#, Ok("C")),
            ("DURABLE.CREATE.S.C", r#"{"durable_name":"C"}"#, Ok("C")),
            ("DURABLE.CREATE.S.C", "{}", Err(10018)),
            ("CREATE.T.C", "{}", Err(10056)),
            ("CREATE.S.a/b", "{}", Err(10127)),
            ("CREATE.S", r#"{"durable_name":"C"}"#, Err(10020)),
            ("CREATE.S.C", r#"{"durable_name":"D"}"#, Err(10017)),
            ("CREATE.S.C.a", r#"{"filter_subject":"b"}"#, Err(10131)),
            ("CREATE.S.C.a", r#"{"filter_subjects":["a"]}"#, Err(10137)),
            ("CREATE.S.C", r#"{"num_replicas":3}"#, Err(10074)),
        ] {
            let payload = format!(r#"{{"stream_name":"S","action":"","config":{config}}}"#);
            let name = parse(&format!("CONSUMER.{endpoint}"), &payload).map(|body| match body {
                Body::ConsumerCreate { config, .. } => config.name,
                other => panic!("{other:?}"),
            });
            assert_eq!(name, expected.map(String::from), "{endpoint} {config}");
        }
    }
}
