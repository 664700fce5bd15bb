//! One JSON object per operation, keyed by the names that filters use. A field that is absent has no key.

use serde_json::Value;

use super::out::{Out, write_ip, write_number, write_seconds};
use crate::protocol::Verb;
use crate::tools::dissect::fields;
use crate::tools::dissect::item::Item;
use crate::tools::dissect::nats::headers::Headers;

/// Opens the object.
pub fn write_place(line: &mut Vec<u8>, item: &Item<'_>) {
    let place = item.place;
    let is_ipv4 = place.source.ip.is_ipv4();
    line.extend_from_slice(br#"{"frame.number":"#);
    write_number(line, place.stamp.frame);
    line.extend_from_slice(br#","frame.time_epoch":"#);
    write_seconds(line, place.stamp.time_ns, 9);
    line.extend_from_slice(br#","frame.time_relative":"#);
    write_seconds(line, item.elapsed_ns, 9);
    line.extend_from_slice(if is_ipv4 { br#","ip.src":""# } else { br#","ipv6.src":""# });
    write_ip(line, place.source.ip);
    line.extend_from_slice(if is_ipv4 { br#"","ip.dst":""# } else { br#"","ipv6.dst":""# });
    write_ip(line, place.destination.ip);
    line.extend_from_slice(br#"","tcp.srcport":"#);
    write_number(line, place.source.port.into());
    line.extend_from_slice(br#","tcp.dstport":"#);
    write_number(line, place.destination.port.into());
    line.extend_from_slice(br#","tcp.stream":"#);
    write_number(line, place.connection);
    line.extend_from_slice(br#","nats.direction":""#);
    line.extend_from_slice(place.direction().as_bytes());
    line.extend_from_slice(br#"","nats.op":""#);
}

#[inline(always)]
fn text(out: &mut Out<'_>, key: &str, value: Option<&[u8]>) {
    if let Some(value) = value {
        out.raw(",\"").raw(key).raw("\":\"").json_text(value).raw("\"");
    }
}

#[inline(always)]
fn number(out: &mut Out<'_>, key: &str, value: Option<u64>) {
    if let Some(value) = value {
        out.raw(",\"").raw(key).raw("\":").number(value);
    }
}

/// Goes on from `write_place`.
pub fn write_operation(out: &mut Out<'_>, item: &Item<'_>) {
    let verb = item.verb();
    out.verb(verb).raw("\",\"").raw(fields::name_of(verb)).raw("\":true");
    text(out, "nats.subject", item.subject());
    text(out, "nats.reply_to", item.reply());
    text(out, "nats.subscription.id", item.sid());
    text(out, "nats.subscription.group", item.group());
    number(out, "nats.subscription.max_msgs", item.max_msgs());
    number(out, "nats.subscription.weight", item.weight());
    text(out, "nats.account", item.account());
    text(out, "nats.origin", item.origin());
    text(out, "nats.queues", item.queues());
    text(out, "nats.err_msg", item.error());
    number(out, "nats.total_length", item.total_len());
    number(out, "nats.headers.length", item.headers_len());
    number(out, "nats.body.length", item.payload_len());
    number(out, "nats.missing_length", item.missing_len());
    if let Some((request, latency_ns)) = item.request.zip(item.latency_ns()) {
        out.raw(r#","nats.request.in":"#).number(request.frame).raw(r#","nats.response.latency":"#).seconds(latency_ns);
    }
    if matches!(verb, Verb::Info | Verb::Connect) {
        text(out, "nats.features.unreadable", item.unreadable_options());
        for (name, value) in item.options().into_iter().flatten() {
            out.raw(",\"").raw(fields::name_of(verb)).raw(".").json_text(name.as_bytes()).raw("\":");
            write_value(out, value);
        }
    }
    if let Some(headers) = item.headers() {
        write_headers(out, &headers);
    }
    match item.payload() {
        Some(payload) if !payload.is_ascii() && str::from_utf8(payload).is_err() => {
            out.raw(r#","nats.payload.base64":""#).base64(payload).raw("\"");
        }
        payload => text(out, "nats.payload", payload),
    }
    out.raw("}\n");
}

fn write_headers(out: &mut Out<'_>, headers: &Headers<'_>) {
    text(out, "nats.header.version", headers.version());
    let version = headers.major_and_minor();
    number(out, "nats.header.version.major", version.map(|both| both.0));
    number(out, "nats.header.version.minor", version.map(|both| both.1));
    number(out, "nats.header.status", headers.status());
    text(out, "nats.header.description", headers.description());
    write_array(out, "nats.header.name", headers.iter().map(|header| header.name));
    write_array(out, "nats.header.value", headers.iter().map(|header| header.value));
}

fn write_array<'a>(out: &mut Out<'_>, key: &str, mut values: impl Iterator<Item = &'a [u8]>) {
    let Some(first) = values.next() else { return };
    out.raw(",\"").raw(key).raw("\":[\"").json_text(first);
    for value in values {
        out.raw("\",\"").json_text(value).spill();
    }
    out.raw("\"]");
}

/// Unlike `serde_json`, this also escapes the control characters that lie beyond ASCII.
pub fn write_value(out: &mut Out<'_>, value: &Value) {
    let separator = |index| if index == 0 { "" } else { "," };
    match value {
        Value::String(text) => out.raw("\"").json_text(text.as_bytes()).raw("\""),
        Value::Array(values) => {
            out.raw("[");
            for (index, value) in values.iter().enumerate() {
                write_value(out.raw(separator(index)), value);
            }
            out.raw("]")
        }
        Value::Object(members) => {
            out.raw("{");
            for (index, (name, value)) in members.iter().enumerate() {
                write_value(out.raw(separator(index)).raw("\"").json_text(name.as_bytes()).raw("\":"), value);
            }
            out.raw("}")
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {
            serde_json::to_writer(&mut out.buffer, value).expect("a vector takes anything");
            out
        }
    }
    .spill();
}
