//! The summary line and the tree.

use std::io::Write;

use super::json;
use super::out::{Out, hex, write_ip, write_number, write_seconds};
use crate::protocol::Verb;
use crate::tools::dissect::fields;
use crate::tools::dissect::item::{Endpoint, Item};

const FRAME_WIDTH: usize = 7;
const TIME_WIDTH: usize = 12;
const DUMP_ROW_BYTES: usize = 16;

pub fn write_place(line: &mut Vec<u8>, item: &Item<'_>, shows_utc: bool) {
    let place = item.place;
    right_aligned(line, FRAME_WIDTH, |line| write_number(line, place.stamp.frame));
    line.push(b' ');
    if shows_utc {
        write_utc(line, place.stamp.time_ns);
    } else {
        right_aligned(line, TIME_WIDTH, |line| write_seconds(line, item.elapsed_ns, 6));
    }
    line.push(b' ');
    write_endpoint(line, place.source);
    line.extend_from_slice(b" -> ");
    write_endpoint(line, place.destination);
    line.push(b' ');
    line.extend_from_slice(place.direction().as_bytes());
    line.push(b' ');
}

fn right_aligned(line: &mut Vec<u8>, width: usize, write: impl FnOnce(&mut Vec<u8>)) {
    let start = line.len();
    write(line);
    let len = line.len() - start;
    if len < width {
        line.resize(start + width, b' ');
        line.copy_within(start..start + len, start + width - len);
        line[start..start + width - len].fill(b' ');
    }
}

fn write_utc(line: &mut Vec<u8>, time_ns: i64) {
    let time = jiff::Timestamp::from_nanosecond(time_ns.into()).expect("64 bits of nanoseconds are in range");
    write!(line, "{time:.6}").expect("a vector takes anything");
}

fn write_endpoint(line: &mut Vec<u8>, endpoint: Endpoint) {
    line.extend(endpoint.ip.is_ipv6().then_some(b'['));
    write_ip(line, endpoint.ip);
    line.extend(endpoint.ip.is_ipv6().then_some(b']'));
    line.push(b':');
    write_number(line, endpoint.port.into());
}

#[inline(always)]
fn text(out: &mut Out<'_>, label: &str, value: Option<&[u8]>, end: &str) {
    if let Some(value) = value {
        out.raw(label).text(value).raw(end);
    }
}

#[inline(always)]
fn number(out: &mut Out<'_>, label: &str, value: Option<u64>, end: &str) {
    if let Some(value) = value {
        out.raw(label).number(value).raw(end);
    }
}

pub fn write_summary(out: &mut Out<'_>, item: &Item<'_>) {
    out.verb(item.verb());
    text(out, " ", item.subject(), "");
    text(out, " group=", item.group(), "");
    text(out, " sid=", item.sid(), "");
    text(out, " reply=", item.reply(), "");
    number(out, " weight=", item.weight(), "");
    text(out, " account=", item.account(), "");
    text(out, " origin=", item.origin(), "");
    text(out, " queues=", item.queues(), "");
    number(out, " max=", item.max_msgs(), "");
    if let Some(len) = item.headers_len() {
        number(out, " status=", item.headers().and_then(|headers| headers.status()), "");
        out.raw(" headers=").number(len);
    }
    number(out, " bytes=", item.payload_len(), "");
    number(out, " missing=", item.missing_len().filter(|_| item.has_gap()), "");
    text(out, " '", item.error(), "'");
    if let Some((request, latency_ns)) = item.request.zip(item.latency_ns()) {
        out.raw(" request=").number(request.frame).raw(" latency=");
        write_seconds(&mut out.buffer, latency_ns, 6);
        out.raw("s");
    }
    if matches!(item.verb(), Verb::Info | Verb::Connect) {
        write_introduction(out, item);
    }
    out.raw("\n");
}

fn write_introduction(out: &mut Out<'_>, item: &Item<'_>) {
    if let Some(it) = item.introduction() {
        let parts = [(" name=", it.server_name), (" name=", it.name), (" lang=", it.lang), (" version=", it.version)];
        for (label, value) in parts.iter().filter(|part| !part.1.is_empty()) {
            out.raw(label).text(value.as_bytes());
        }
    } else if item.options().is_none() {
        out.raw(" (not a JSON object)");
    }
}

pub fn write_tree(out: &mut Out<'_>, item: &Item<'_>) {
    write_summary(out, item);
    out.raw("    frame.time_epoch: ").seconds(item.place.stamp.time_ns).raw("\n");
    out.raw("    tcp.stream: ").number(item.place.connection).raw("\n");
    out.raw("    nats.op: ").verb(item.verb()).raw("\n");
    text(out, "    nats.subject: ", item.subject(), "\n");
    text(out, "    nats.reply_to: ", item.reply(), "\n");
    text(out, "    nats.subscription.id: ", item.sid(), "\n");
    text(out, "    nats.subscription.group: ", item.group(), "\n");
    number(out, "    nats.subscription.max_msgs: ", item.max_msgs(), "\n");
    number(out, "    nats.subscription.weight: ", item.weight(), "\n");
    text(out, "    nats.account: ", item.account(), "\n");
    text(out, "    nats.origin: ", item.origin(), "\n");
    text(out, "    nats.queues: ", item.queues(), "\n");
    text(out, "    nats.err_msg: ", item.error(), "\n");
    number(out, "    nats.total_length: ", item.total_len(), "\n");
    number(out, "    nats.headers.length: ", item.headers_len(), "\n");
    number(out, "    nats.body.length: ", item.payload_len(), "\n");
    number(out, "    nats.missing_length: ", item.missing_len(), "\n");
    if let Some((request, latency_ns)) = item.request.zip(item.latency_ns()) {
        out.raw("    nats.request.in: ").number(request.frame).raw("\n");
        out.raw("    nats.response.latency: ").seconds(latency_ns).raw(" s\n");
    }
    write_options(out, item);
    write_headers(out, item);
    if let Some(payload) = item.payload().filter(|payload| !payload.is_empty()) {
        write_payload(out, payload);
    }
    out.raw("\n");
}

fn write_options(out: &mut Out<'_>, item: &Item<'_>) {
    if !matches!(item.verb(), Verb::Info | Verb::Connect) {
        return;
    }
    text(out, "    nats.features.unreadable: ", item.unreadable_options(), "\n");

    for (name, value) in item.options().into_iter().flatten() {
        out.raw("    ").raw(fields::name_of(item.verb())).raw(".").text(name.as_bytes()).raw(": ");
        json::write_value(out, value);
        out.raw("\n").spill();
    }
}

fn write_headers(out: &mut Out<'_>, item: &Item<'_>) {
    let Some(headers) = item.headers() else { return };
    out.raw("    nats.headers\n");
    text(out, "        nats.header.version: ", headers.version(), "\n");
    if let Some((major, minor)) = headers.major_and_minor() {
        out.raw("            nats.header.version.major: ").number(major).raw("\n");
        out.raw("            nats.header.version.minor: ").number(minor).raw("\n");
    }
    number(out, "        nats.header.status: ", headers.status(), "\n");
    text(out, "        nats.header.description: ", headers.description(), "\n");
    for header in headers.iter() {
        out.raw("        nats.header.name: ").text(header.name).raw("\n");
        out.raw("            nats.header.value: ").text(header.value).raw("\n").spill();
    }
}

fn write_payload(out: &mut Out<'_>, payload: &[u8]) {
    if str::from_utf8(payload).is_ok() {
        out.raw("    nats.payload: ").text(payload).raw("\n");
        return;
    }
    out.raw("    nats.payload:\n");
    for (index, bytes) in payload.chunks(DUMP_ROW_BYTES).enumerate() {
        let (mut digits, mut letters) = ([[b' '; 3]; DUMP_ROW_BYTES], [b'.'; DUMP_ROW_BYTES]);
        for (at, &byte) in bytes.iter().enumerate() {
            digits[at][..2].copy_from_slice(&hex(byte));
            letters[at] = if matches!(byte, b' '..=b'~') { byte } else { b'.' };
        }
        let offset = ((index * DUMP_ROW_BYTES) as u32).to_be_bytes().map(hex);
        out.raw("        ").raw(offset.as_flattened()).raw("  ").raw(digits.as_flattened());
        out.raw(" ").raw(&letters[..bytes.len()]).raw("\n").spill();
    }
}
