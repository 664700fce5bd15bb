//! Writes requests and reads what comes back, in the protocol that any client speaks.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::EPOCH;
use super::ops::{AckKind, Answer, ConsumerView, Delivery, Extent, Lookup, Message, Op, Received, StreamView, code};
use super::state::{
    Acks, Config, ConsumerConfig, Epoch, Filter, Guard, ITEMS, Retention, SLOTS, SUBJECTS, Serial, Start,
};

pub const TAG_BYTES: usize = 12;
/// Any two differ in two bits at least, so that no flipped bit turns one tag into another.
const DIGITS: &[u8; 10] = b"ABDGHKMNPS";
/// Any other subscription only starts a push consumer, whose deliveries this one gets too.
const INBOX_SID: &str = "inbox";

/// A payload is this over and over.
pub fn tag(serial: Serial) -> String {
    format!("<{serial:010}>")
        .chars()
        .map(|it| it.to_digit(10).map_or(it, |digit| DIGITS[digit as usize].into()))
        .collect()
}

/// The serial of the first payload in some bytes. They must not hold a tag by chance.
pub fn serial_in(bytes: &[u8]) -> Option<Serial> {
    let mut tags = bytes.windows(TAG_BYTES).filter(|it| (it[0], it[TAG_BYTES - 1]) == (b'<', b'>'));
    let add = |serial: Serial, byte: &u8| Some(serial * 10 + DIGITS.iter().position(|digit| digit == byte)? as Serial);
    tags.find_map(|tag| tag[1..TAG_BYTES - 1].iter().try_fold(0, add))
}

fn payload(serial: Serial, len: usize) -> Vec<u8> {
    let mut payload = tag(serial).into_bytes().repeat(len / TAG_BYTES);
    // Part of a tag and the checksum after it could spell another message's tag.
    payload.resize(len, b'.');
    payload
}

pub fn headers(id: Option<Serial>, guard: Option<Guard>) -> String {
    let id = id.map(|id| format!("Nats-Msg-Id: id{id}\r\n")).unwrap_or_default();
    let guard = match guard {
        Some(Guard::Seq(seq)) => format!("Nats-Expected-Last-Sequence: {seq}\r\n"),
        Some(Guard::SubjectSeq(seq)) => format!("Nats-Expected-Last-Subject-Sequence: {seq}\r\n"),
        Some(Guard::Id(id)) => format!("Nats-Expected-Last-Msg-Id: id{id}\r\n"),
        None if id.is_empty() => return id,
        None => String::new(),
    };
    format!("NATS/1.0\r\n{id}{guard}\r\n")
}

fn pattern(stream: &str, filter: Filter) -> String {
    match filter {
        Filter::All => format!("{stream}.>"),
        Filter::Group(group) | Filter::GroupAndSubject(group, _) => format!("{stream}.{}.*", char::from(b'a' + group)),
        Filter::Item(item) => format!("{stream}.*.{item}"),
        Filter::Subject(it) => format!("{stream}.{}.{}", char::from(b'a' + it / ITEMS), it % ITEMS),
    }
}

fn subject_number(subject: &str) -> u8 {
    let [_, _, b'.', group @ b'a'..=b'c', b'.', item @ b'0'..=b'3'] = *subject.as_bytes() else {
        panic!("nothing was published to {subject:?}")
    };
    (group - b'a') * ITEMS + item - b'0'
}

fn and_a_half(epochs: Epoch) -> u64 {
    (EPOCH * epochs + EPOCH / 2).as_nanos() as u64
}

fn limit(max: Option<usize>) -> i64 {
    max.map_or(-1, |max| max as i64)
}

fn stream_config(stream: &str, config: &Config) -> Value {
    json!({
        "name": stream,
        "description": config.version.to_string(),
        "subjects": [pattern(stream, Filter::All)],
        "storage": if config.is_in_memory { "memory" } else { "file" },
        "persist_mode": if config.is_async { "async" } else { "default" },
        "allow_direct": config.allows_direct,
        "compression": if config.compresses { "s2" } else { "none" },
        "retention": match config.retention {
            Retention::Limits => "limits",
            Retention::Interest => "interest",
            Retention::WorkQueue => "workqueue",
        },
        "discard": if config.discards_new { "new" } else { "old" },
        "max_msgs": limit(config.max_msgs),
        "max_bytes": limit(config.max_bytes),
        "max_msgs_per_subject": limit(config.max_per_subject),
        "max_age": config.max_age.map_or(0, and_a_half),
        "duplicate_window": and_a_half(config.id_window),
    })
}

fn consumer_config(stream: &str, slot: usize, config: &ConsumerConfig) -> Value {
    let mut json = json!({"durable_name": format!("C{slot}"), "description": config.version.to_string()});
    json["ack_policy"] = match config.acks {
        Acks::None => "none".into(),
        Acks::All => "all".into(),
        Acks::Explicit => "explicit".into(),
    };
    if config.acks != Acks::None {
        (json["ack_wait"], json["max_ack_pending"]) = (and_a_half(0).into(), limit(config.max_pending).into());
    }
    if let Some(max) = config.max_deliver {
        json["max_deliver"] = max.into();
    }
    if config.is_push {
        json["deliver_subject"] = deliver_subject(stream, slot).into();
    }
    json["deliver_policy"] = match config.start {
        Start::All => "all".into(),
        Start::New => "new".into(),
        Start::Last => "last".into(),
        Start::LastPerSubject => "last_per_subject".into(),
        Start::At(seq) => {
            json["opt_start_seq"] = seq.into();
            "by_start_sequence".into()
        }
    };
    match config.filter {
        Filter::All if config.start != Start::LastPerSubject => {}
        Filter::GroupAndSubject(_, other) => {
            json["filter_subjects"] = json!([pattern(stream, config.filter), pattern(stream, Filter::Subject(other))]);
        }
        filter => json["filter_subject"] = pattern(stream, filter).into(),
    }
    json!({"stream_name": stream, "config": json})
}

/// Subscribes to the answers and deliveries of all a stream's clients. A wildcard starts no push consumer.
pub fn subscribe_to_inbox(stream: &str) -> String {
    format!("SUB r.{stream}.* {INBOX_SID}\r\n")
}

fn deliver_subject(stream: &str, slot: usize) -> String {
    format!("r.{stream}.C{slot}")
}

pub fn write(out: &mut impl Write, stream: &str, serial: Serial, op: &Op) -> std::io::Result<()> {
    let api = |endpoint: &str, body: Value| (format!("$JS.API.{endpoint}.{stream}"), body.to_string());
    let plain = |endpoint: &str| (format!("$JS.API.{endpoint}.{stream}"), String::new());
    let of_consumer = |slot: &usize, (subject, body): (String, String)| (format!("{subject}.C{slot}"), body);
    let (subject, body) = match op {
        Op::Publish(publish) => {
            let (subject, headers) = (pattern(stream, Filter::Subject(publish.subject)), &publish.headers);
            let len = headers.len() + publish.payload_len;
            match headers.len() {
                0 => write!(out, "PUB {subject} r.{stream}.{serial} {len}\r\n")?,
                headers_len => write!(out, "HPUB {subject} r.{stream}.{serial} {headers_len} {len}\r\n{headers}")?,
            }
            out.write_all(&payload(publish.serial, publish.payload_len))?;
            return out.write_all(b"\r\n");
        }
        Op::Create(config) => api("STREAM.CREATE", stream_config(stream, config)),
        Op::Update(config) => api("STREAM.UPDATE", stream_config(stream, config)),
        Op::Delete => plain("STREAM.DELETE"),
        Op::Info => api("STREAM.INFO", json!({"deleted_details": true, "subjects_filter": ">"})),
        Op::Get { lookup, is_direct } => {
            let body = match *lookup {
                Lookup::Seq(seq) => json!({"seq": seq}),
                Lookup::Last(filter) => json!({"last_by_subj": pattern(stream, filter)}),
                Lookup::Next(seq, filter) => json!({"seq": seq, "next_by_subj": pattern(stream, filter)}),
            };
            api(if *is_direct { "DIRECT.GET" } else { "STREAM.MSG.GET" }, body)
        }
        Op::Remove { seq, erases } => api("STREAM.MSG.DELETE", json!({"seq": seq, "no_erase": !erases})),
        Op::Purge { filter, extent } => {
            let mut body = match extent {
                Extent::All => json!({}),
                Extent::Before(seq) => json!({"seq": seq}),
                Extent::Keep(count) => json!({"keep": count}),
            };
            if *filter != Filter::All {
                body["filter"] = pattern(stream, *filter).into();
            }
            api("STREAM.PURGE", body)
        }
        Op::PutConsumer(slot, config) => {
            of_consumer(slot, api("CONSUMER.CREATE", consumer_config(stream, *slot, config)))
        }
        Op::DeleteConsumer(slot) => of_consumer(slot, plain("CONSUMER.DELETE")),
        Op::Consumers => plain("CONSUMER.LIST"),
        Op::Subscribe(slot) => {
            write!(out, "SUB {} {slot}\r\n", deliver_subject(stream, *slot))?;
            plain("CONSUMER.LIST")
        }
        Op::Unsubscribe(slot) => {
            write!(out, "UNSUB {slot}\r\n")?;
            plain("CONSUMER.LIST")
        }
        Op::Pull { slot, batch, wait_ms } => {
            let waiting = wait_ms.map(|millis| json!({"batch": batch, "expires": millis * 1_000_000}));
            let body = waiting.unwrap_or_else(|| json!({"batch": batch, "no_wait": true}));
            of_consumer(slot, api("CONSUMER.MSG.NEXT", body))
        }
        Op::Ack { slot, seq, kind, .. } => {
            let body = match kind {
                AckKind::Ack => "+ACK",
                AckKind::Nak => "-NAK",
                AckKind::Term => "+TERM",
            };
            (format!("$JS.ACK.{stream}.C{slot}.1.{seq}.1.1.0"), body.into())
        }
    };
    match op {
        Op::Ack { is_confirmed: false, .. } => write!(out, "PUB {subject} {}\r\n{body}\r\n", body.len()),
        _ => write!(out, "PUB {subject} r.{stream}.{serial} {}\r\n{body}\r\n", body.len()),
    }
}

/// Takes whole messages off the front of `input`, up to the first that is for the inbox.
pub fn read(input: &mut &[u8]) -> Option<Received> {
    loop {
        let (line, rest) = input.split_at(memchr::memchr(b'\n', input)? + 1);
        let line = text(line).trim_end();
        if line.starts_with("INFO ") || line == "PING" {
            *input = rest;
            continue;
        }
        let (subject, sid, reply, headers_len, len) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["MSG", subject, sid, len] => (subject, sid, "", "0", len),
            ["MSG", subject, sid, reply, len] => (subject, sid, reply, "0", len),
            ["HMSG", subject, sid, headers_len, len] => (subject, sid, "", headers_len, len),
            ["HMSG", subject, sid, reply, headers_len, len] => (subject, sid, reply, headers_len, len),
            _ => panic!("the broker said {line:?}"),
        };
        let (body, rest) = rest.split_at_checked(number(len) as usize + 2)?;
        let (headers, payload) = body[..body.len() - 2].split_at(number(headers_len) as usize);
        *input = rest;
        if sid == INBOX_SID {
            return Some(parse(subject, reply, text(headers), payload));
        }
    }
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).expect("damaged bytes were served")
}

fn number(text: &str) -> u64 {
    text.parse().unwrap_or_else(|_| panic!("{text:?} is no number"))
}

fn parse(subject: &str, reply: &str, headers: &str, payload: &[u8]) -> Received {
    if let [_, _, _, consumer, deliveries, seq, consumer_seq, _, left] = reply.split('.').collect::<Vec<_>>()[..] {
        let message = message(number(seq), subject, headers, payload);
        let [deliveries, consumer_seq, left] = [deliveries, consumer_seq, left].map(number);
        let delivery = Delivery { message, deliveries, consumer_seq, num_pending: left as usize };
        return Received::Delivery(number(&consumer[1..]) as usize, delivery);
    }
    let mut lost = Vec::new();
    let answer = match headers.strip_prefix("NATS/1.0 ") {
        Some(status) if status.starts_with("404 Message") => Answer::Refused(code::NO_MESSAGE),
        Some(status) if status.starts_with("503") => Answer::Stopped,
        Some(status) => Answer::Status(number(&status[..3]) as u16),
        None if !headers.is_empty() => Answer::Message(direct_message(headers, payload)),
        None if payload.is_empty() => Answer::Done,
        None => {
            let json: Value = serde_json::from_slice(payload).expect("an answer is JSON");
            lost = numbers(&json["state"]["lost"]["msgs"]);
            answer(&json)
        }
    };
    Received::Answer(number(subject.rsplit('.').next().unwrap_or_default()), answer, lost)
}

fn message(seq: u64, subject: &str, headers: &str, bytes: &[u8]) -> Message {
    let serial = serial_in(bytes).filter(|&serial| bytes == payload(serial, bytes.len()));
    let serial = serial.unwrap_or_else(|| panic!("message {seq} was served with a payload that nobody published"));
    Message { seq, serial, subject: subject_number(subject), headers: headers.into(), payload_len: bytes.len() }
}

fn direct_message(headers: &str, payload: &[u8]) -> Message {
    let (own, added) = headers.split_once("Nats-Stream: ").expect("a direct get names its stream");
    let field = |name| added.lines().find_map(|line| line.strip_prefix(name)).expect("a direct get has this header");
    let own = if own == "NATS/1.0\r\n" { String::new() } else { format!("{own}\r\n") };
    message(number(field("Nats-Sequence: ")), field("Nats-Subject: "), &own, payload)
}

fn count(json: &Value) -> u64 {
    json.as_u64().unwrap_or(0)
}

fn numbers(json: &Value) -> Vec<u64> {
    json.as_array().into_iter().flatten().map(count).collect()
}

fn string(json: &Value) -> &str {
    json.as_str().unwrap_or_default()
}

fn answer(json: &Value) -> Answer {
    if let Some(error) = json.get("error") {
        let (code, description) = (count(&error["err_code"]), string(&error["description"]));
        return match code {
            _ if description.contains("stopped after a disk error") => Answer::Stopped,
            code::NOT_DELETED if description.ends_with("EOF") => Answer::Refused(code::NO_SEQUENCE),
            code::NOT_STORED if description.starts_with("maximum") => Answer::Refused(code),
            code::NOT_STORED | code::NOT_CREATED | code::NOT_DELETED => Answer::DiskError(code, description.into()),
            _ => Answer::Refused(code),
        };
    }
    match string(&json["type"]).trim_start_matches("io.nats.jetstream.api.v1.") {
        "" if json["duplicate"] == true => Answer::Duplicate(count(&json["seq"])),
        "" => Answer::Stored(count(&json["seq"])),
        "stream_purge_response" => Answer::Purged(count(&json["purged"]) as usize),
        "stream_info_response" => Answer::Stream(stream_view(json)),
        "stream_msg_get_response" => {
            let stored = &json["message"];
            let [headers, data] =
                ["hdrs", "data"].map(|it| STANDARD.decode(string(&stored[it])).expect("it is base64"));
            Answer::Message(message(count(&stored["seq"]), string(&stored["subject"]), text(&headers), &data))
        }
        "consumer_create_response" => Answer::Consumer(consumer_view(json)),
        "consumer_list_response" => {
            let mut views = [None; SLOTS];
            for info in json["consumers"].as_array().into_iter().flatten() {
                views[number(&string(&info["name"])[1..]) as usize] = Some(consumer_view(info));
            }
            Answer::Consumers(views)
        }
        _ => Answer::Done,
    }
}

fn stream_view(json: &Value) -> StreamView {
    let (state, mut per_subject) = (&json["state"], [0; SUBJECTS as usize]);
    let (first_seq, last_seq) = (count(&state["first_seq"]).max(1), count(&state["last_seq"]));
    let deleted = numbers(&state["deleted"]);
    let seqs: Vec<_> = (first_seq..=last_seq).filter(|seq| deleted.binary_search(seq).is_err()).collect();
    assert_eq!(seqs.len() as u64, count(&state["messages"]), "a stream's state contradicts itself: {state}");
    for (subject, messages) in state["subjects"].as_object().into_iter().flatten() {
        per_subject[usize::from(subject_number(subject))] = count(messages) as usize;
    }
    let version = number(string(&json["config"]["description"]));
    StreamView { version, last_seq, bytes: count(&state["bytes"]) as usize, per_subject, seqs }
}

fn consumer_view(json: &Value) -> ConsumerView {
    ConsumerView {
        version: number(string(&json["config"]["description"])),
        delivered_seq: count(&json["delivered"]["stream_seq"]),
        deliveries: count(&json["delivered"]["consumer_seq"]),
        num_ack_pending: count(&json["num_ack_pending"]) as usize,
        num_redelivered: count(&json["num_redelivered"]) as usize,
        num_pending: count(&json["num_pending"]) as usize,
    }
}
