//! The names that filters use, and the values that an item has under each. The names are Wireshark's where it has one.

use std::net::IpAddr;

use serde_json::Value as Json;

use super::item::Item;
use crate::protocol::Verb;

/// Numbers are compared in billionths, which is exact for counts and for times alike.
pub const UNIT: i128 = 1_000_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    /// Present or not, and nothing else.
    Label,
    Text,
    Integer,
    Seconds,
    Address,
    /// Whatever the JSON holds.
    Option,
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Present,
    Text(&'a [u8]),
    Number(i128),
    Boolean(bool),
    Address(IpAddr),
}

/// Is shown a field's values one by one, until it returns true.
pub type Probe<'p> = &'p mut dyn FnMut(Value<'_>) -> bool;
type Getter = fn(&Item<'_>, Probe<'_>) -> bool;

#[derive(Clone)]
pub enum Field {
    Plain(Type, Getter),
    Operation(Verb),
    Option(Verb, Box<str>),
}

/// In the order of `Verb::ALL`.
const OPERATIONS: [&str; Verb::ALL.len()] = [
    "nats.info",
    "nats.connect",
    "nats.pub",
    "nats.hpub",
    "nats.sub",
    "nats.unsub",
    "nats.msg",
    "nats.hmsg",
    "nats.ping",
    "nats.pong",
    "nats.ok",
    "nats.err",
    "nats.rmsg",
    "nats.lmsg",
    "nats.rsub",
    "nats.runsub",
    "nats.lsub",
    "nats.lunsub",
    "nats.asub",
    "nats.aunsub",
];

#[rustfmt::skip]
const PLAIN: &[(&str, Type, Getter)] = &[
    ("nats", Type::Label, |_, probe| probe(Value::Present)),
    ("nats.op", Type::Text, |it, probe| texts([it.verb().name().as_bytes()], probe)),
    ("nats.direction", Type::Text, |it, probe| texts([it.place.direction().as_bytes()], probe)),
    ("nats.subject", Type::Text, |it, probe| texts(it.subject(), probe)),
    ("nats.reply_to", Type::Text, |it, probe| texts(it.reply(), probe)),
    ("nats.subscription.id", Type::Text, |it, probe| texts(it.sid(), probe)),
    ("nats.subscription.group", Type::Text, |it, probe| texts(it.group(), probe)),
    ("nats.subscription.max_msgs", Type::Integer, |it, probe| integers(it.max_msgs(), probe)),
    ("nats.subscription.weight", Type::Integer, |it, probe| integers(it.weight(), probe)),
    ("nats.account", Type::Text, |it, probe| texts(it.account(), probe)),
    ("nats.origin", Type::Text, |it, probe| texts(it.origin(), probe)),
    ("nats.queues", Type::Text, |it, probe| texts(it.queues(), probe)),
    ("nats.total_length", Type::Integer, |it, probe| integers(it.total_len(), probe)),
    ("nats.headers.length", Type::Integer, |it, probe| integers(it.headers_len(), probe)),
    ("nats.body.length", Type::Integer, |it, probe| integers(it.payload_len(), probe)),
    ("nats.missing_length", Type::Integer, |it, probe| integers(it.missing_len(), probe)),
    ("nats.headers", Type::Label, |it, probe| it.headers().is_some() && probe(Value::Present)),
    ("nats.header", Type::Text, |it, probe| it.headers().is_some_and(|all| texts(all.iter().map(|one| one.line), probe))),
    ("nats.header.name", Type::Text, |it, probe| it.headers().is_some_and(|all| texts(all.iter().map(|one| one.name), probe))),
    ("nats.header.value", Type::Text, |it, probe| it.headers().is_some_and(|all| texts(all.iter().map(|one| one.value), probe))),
    ("nats.header.version", Type::Text, |it, probe| texts(it.headers().and_then(|all| all.version()), probe)),
    ("nats.header.version.major", Type::Integer, |it, probe| integers(version(it).map(|both| both.0), probe)),
    ("nats.header.version.minor", Type::Integer, |it, probe| integers(version(it).map(|both| both.1), probe)),
    ("nats.header.status", Type::Integer, |it, probe| integers(it.headers().and_then(|all| all.status()), probe)),
    ("nats.header.description", Type::Text, |it, probe| texts(it.headers().and_then(|all| all.description()), probe)),
    ("nats.payload", Type::Text, |it, probe| texts(it.payload(), probe)),
    ("nats.features", Type::Label, |it, probe| it.options().is_some() && probe(Value::Present)),
    ("nats.features.unreadable", Type::Text, |it, probe| texts(it.unreadable_options(), probe)),
    ("nats.err_msg", Type::Text, |it, probe| texts(it.error(), probe)),
    ("nats.request.in", Type::Integer, |it, probe| integers(it.request.map(|request| request.frame), probe)),
    ("nats.response.latency", Type::Seconds, |it, probe| nanos(it.latency_ns(), probe)),
    ("frame.number", Type::Integer, |it, probe| integers([it.place.stamp.frame], probe)),
    ("frame.time_epoch", Type::Seconds, |it, probe| nanos(Some(it.place.stamp.time_ns), probe)),
    ("frame.time_relative", Type::Seconds, |it, probe| nanos(Some(it.elapsed_ns), probe)),
    ("ip", Type::Label, |it, probe| it.place.source.ip.is_ipv4() && probe(Value::Present)),
    ("ip.src", Type::Address, |it, probe| addresses(&ips(it)[..1], false, probe)),
    ("ip.dst", Type::Address, |it, probe| addresses(&ips(it)[1..], false, probe)),
    ("ip.addr", Type::Address, |it, probe| addresses(&ips(it), false, probe)),
    ("ipv6", Type::Label, |it, probe| it.place.source.ip.is_ipv6() && probe(Value::Present)),
    ("ipv6.src", Type::Address, |it, probe| addresses(&ips(it)[..1], true, probe)),
    ("ipv6.dst", Type::Address, |it, probe| addresses(&ips(it)[1..], true, probe)),
    ("ipv6.addr", Type::Address, |it, probe| addresses(&ips(it), true, probe)),
    ("tcp", Type::Label, |_, probe| probe(Value::Present)),
    ("tcp.srcport", Type::Integer, |it, probe| integers([it.place.source.port.into()], probe)),
    ("tcp.dstport", Type::Integer, |it, probe| integers([it.place.destination.port.into()], probe)),
    ("tcp.port", Type::Integer, |it, probe| integers([it.place.source.port, it.place.destination.port].map(u64::from), probe)),
    ("tcp.stream", Type::Integer, |it, probe| integers([it.place.connection], probe)),
];

fn texts<'a>(values: impl IntoIterator<Item = &'a [u8]>, probe: Probe<'_>) -> bool {
    values.into_iter().any(|text| probe(Value::Text(text)))
}

fn integers(values: impl IntoIterator<Item = u64>, probe: Probe<'_>) -> bool {
    values.into_iter().any(|integer| probe(Value::Number(i128::from(integer) * UNIT)))
}

fn nanos(value: Option<i64>, probe: Probe<'_>) -> bool {
    value.is_some_and(|nanos| probe(Value::Number(nanos.into())))
}

fn addresses(values: &[IpAddr], wants_ipv6: bool, probe: Probe<'_>) -> bool {
    values.iter().any(|ip| ip.is_ipv6() == wants_ipv6 && probe(Value::Address(*ip)))
}

fn ips(item: &Item<'_>) -> [IpAddr; 2] {
    [item.place.source.ip, item.place.destination.ip]
}

fn version(item: &Item<'_>) -> Option<(u64, u64)> {
    item.headers()?.major_and_minor()
}

/// The field that is present in every operation of this kind, such as `nats.pub`.
#[inline]
pub fn name_of(verb: Verb) -> &'static str {
    OPERATIONS[verb as usize]
}

pub fn names() -> impl Iterator<Item = &'static str> {
    OPERATIONS.into_iter().chain(PLAIN.iter().map(|field| field.0))
}

/// The known name that is most like an unknown one.
pub fn nearest(unknown: &str) -> String {
    let unknown = unknown.to_lowercase();
    // An option keeps its key, and a name may have been typed without its protocol.
    let key = unknown.splitn(3, '.').nth(2).filter(|key| !key.is_empty());
    let options =
        key.into_iter().flat_map(|key| [Verb::Info, Verb::Connect].map(|it| format!("{}.{key}", name_of(it))));
    let distance = |name: &String| {
        let (whole, bare) = (name.as_str(), name.split_once('.').map_or("", |parts| parts.1));
        let edits = strsim::damerau_levenshtein(&unknown, whole);
        let is_its_start = unknown.len() > "nats.".len() + 3 && name.starts_with(&unknown);
        let is_option = names().all(|known| known != name);
        let edits = if bare == unknown || is_its_start { edits.min(1) } else { edits };
        if is_option { edits * 2 } else { edits }
    };
    names().map(String::from).chain(options).min_by_key(distance).expect("there are fields")
}

impl Field {
    pub fn named(name: &str) -> Option<Self> {
        let option = |verb| {
            let key = name.strip_prefix(name_of(verb))?.strip_prefix('.').filter(|key| !key.is_empty())?;
            Some(Self::Option(verb, key.into()))
        };
        (PLAIN.iter().find(|field| field.0 == name).map(|field| Self::Plain(field.1, field.2)))
            .or_else(|| Verb::ALL.into_iter().find(|&verb| name_of(verb) == name).map(Self::Operation))
            .or_else(|| option(Verb::Info))
            .or_else(|| option(Verb::Connect))
    }

    pub fn value_type(&self) -> Type {
        match self {
            Self::Plain(value_type, _) => *value_type,
            Self::Operation(_) => Type::Label,
            Self::Option(..) => Type::Option,
        }
    }

    /// Whether `probe` returns true for any of the item's values.
    pub fn any(&self, item: &Item<'_>, probe: Probe<'_>) -> bool {
        match self {
            Self::Plain(_, getter) => getter(item, probe),
            Self::Operation(verb) => item.verb() == *verb && probe(Value::Present),
            Self::Option(verb, path) => {
                item.verb() == *verb
                    && item
                        .options()
                        .is_some_and(|all| all.iter().any(|(name, value)| within(name, value, path, probe)))
            }
        }
    }
}

/// Names ignore case, as they do for a server, and dots lead into nested objects.
fn within(name: &str, value: &Json, path: &str, probe: Probe<'_>) -> bool {
    path.split_at_checked(name.len())
        .is_some_and(|(head, rest)| head.eq_ignore_ascii_case(name) && follow(value, rest, probe))
}

fn follow(value: &Json, rest: &str, probe: Probe<'_>) -> bool {
    match (value, rest.strip_prefix('.')) {
        (Json::Array(values), _) => values.iter().any(|value| follow(value, rest, probe)),
        (Json::Object(options), Some(path)) => options.iter().any(|(name, value)| within(name, value, path, probe)),
        _ if !rest.is_empty() => false,
        (Json::Null, _) => false,
        (Json::Object(_), _) => probe(Value::Present),
        (Json::Bool(flag), _) => probe(Value::Boolean(*flag)),
        (Json::String(text), _) => probe(Value::Text(text.as_bytes())),
        (Json::Number(number), _) => {
            let inexact = || (number.as_f64().unwrap_or_default() * UNIT as f64).round() as i128;
            probe(Value::Number(number.as_i128().map_or_else(inexact, |whole| whole * UNIT)))
        }
    }
}
