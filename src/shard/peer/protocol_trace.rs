//! The protocol trace that `-V` asks for. Clients' bytes are escaped, and their secrets left out.

use tracing::trace;

use crate::config::Logging;
use crate::protocol::link::{Interest, LinkMessage, LinkOp};
use crate::protocol::{Message, Op, redact_connect};
use crate::shard::conn::Connection;

/// The broker's own client is traced only with `trace_verbose`.
pub fn shows(conn: &Connection, logging: &Logging) -> bool {
    conn.peer.login().is_some() || logging.trace_verbose
}

#[cold]
pub fn operation(conn: &Connection, op: &Op<'_>, logging: &Logging) {
    match *op {
        _ if !shows(conn, logging) => {}
        Op::Pub(message) => publish(conn, "PUB", &message, logging),
        Op::HPub(message) => publish(conn, "HPUB", &message, logging),
        Op::Sub { filter, queue: None, sid } => trace!("{conn} - <<- [SUB {} {}]", text(filter), text(sid)),
        Op::Sub { filter, queue: Some(queue), sid } => {
            trace!("{conn} - <<- [SUB {} {} {}]", text(filter), text(queue), text(sid));
        }
        Op::Unsub { sid, max: 0 } => trace!("{conn} - <<- [UNSUB {}]", text(sid)),
        Op::Unsub { sid, max } => trace!("{conn} - <<- [UNSUB {} {max}]", text(sid)),
        Op::Ping => trace!("{conn} - <<- [PING]"),
        Op::Pong => trace!("{conn} - <<- [PONG]"),
        Op::Connect(json) => trace!("{conn} - <<- [CONNECT {}]", redact_connect(json)),
        Op::Info(_) => trace!("{conn} - <<- [INFO]"),
        Op::Ok => trace!("{conn} - <<- [+OK]"),
        Op::Err(words) => trace!("{conn} - <<- [-ERR {}]", text(words)),
    }
}

#[cold]
pub fn link_operation(conn: &Connection, op: &LinkOp<'_>, logging: &Logging) {
    let like_a_client = match *op {
        LinkOp::Message(LinkMessage { account, message, forwarding }) => {
            let name = [b"MSG", forwarding.origin, account, forwarding.groups].into_iter().filter(|it| !it.is_empty());
            return publish(conn, &text(&name.collect::<Vec<_>>().join(&b' ')), &message, logging);
        }
        LinkOp::Interest(Interest { account, filter, group, origin, weight }) => {
            let words = [origin.unwrap_or_default(), account, filter, group.unwrap_or_default()];
            let words = words.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(&b' ');
            return trace!("{conn} - <<- [INTEREST {} {weight}]", text(&words));
        }
        LinkOp::Info(json) => return trace!("{conn} - <<- [INFO {}]", text(json)),
        LinkOp::Connect(json) => Op::Connect(json),
        LinkOp::Ping => Op::Ping,
        LinkOp::Pong => Op::Pong,
        LinkOp::Err(words) => Op::Err(words),
        LinkOp::Ignored => Op::Ok,
    };
    operation(conn, &like_a_client, logging);
}

fn publish(conn: &Connection, name: &str, message: &Message<'_>, logging: &Logging) {
    trace!("{conn} - <<- [{name} {}{}]", text(message.subject), text(message.arguments()));
    let body = message.body();
    let traced = if logging.trace_headers { &body[..message.shape.header_len as usize] } else { body };
    if message.has_headers() || !logging.trace_headers {
        let shown = &traced[..traced.len().min(logging.max_traced_msg_len.unwrap_or(usize::MAX))];
        let cut = if shown.len() < traced.len() { "..." } else { "" };
        trace!("{conn} - <<- MSG_PAYLOAD: [\"{}{cut}\"]", shown.escape_ascii());
    }
}

#[cold]
pub fn delivery(conn: &Connection, sid: &[u8], message: &Message<'_>) {
    let name = if message.has_headers() { "HMSG" } else { "MSG" };
    trace!("{conn} - ->> [{name} {} {}{}]", text(message.subject), text(sid), text(message.arguments()));
}

#[cold]
pub fn control_line(conn: &Connection, line: &[u8]) {
    for line in line.trim_ascii_end().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end) {
        match line.strip_prefix(b"CONNECT ") {
            Some(json) => trace!("{conn} - ->> [CONNECT {}]", redact_connect(json)),
            None => trace!("{conn} - ->> [{}]", text(line)),
        }
    }
}

/// The log escapes control characters itself.
fn text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}
