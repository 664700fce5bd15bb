//! Reads a server's operations in place, with no allocation, however the bytes were split on their way.

use super::DeliveryLine;
use crate::base::text::printable;

/// INFO is the longest line; a large cluster's list of addresses stays far below this.
const LINE_BYTES_MAX: usize = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub enum ServerOp<'a> {
    /// The JSON text of an INFO.
    Info(&'a [u8]),
    /// A MSG or an HMSG.
    Message(Message<'a>),
    Ping,
    Pong,
    Ok,
    /// The text of an -ERR, without its quotes.
    Err(&'a [u8]),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub subject: &'a [u8],
    pub sid: &'a [u8],
    pub reply: Option<&'a [u8]>,
    /// The header block; empty for a MSG.
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("it sent `{0}`, which is not the NATS protocol")]
    Malformed(String),
    #[error("it sent a line of more than {LINE_BYTES_MAX} bytes")]
    LineTooLong,
    #[error("it sent a message whose length is not the one announced in `{0}`")]
    WrongLength(String),
}

/// The first operation in `input` and its length in bytes, or `None` while it is incomplete.
pub fn parse_op(input: &[u8]) -> Result<Option<(ServerOp<'_>, usize)>, ProtocolError> {
    let Some(newline) = memchr::memchr(b'\n', input) else {
        return if input.len() > LINE_BYTES_MAX { Err(ProtocolError::LineTooLong) } else { Ok(None) };
    };
    let line = input[..newline].trim_ascii_end();
    let line_len = newline + 1;
    let (name, args) = line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    let is = |expected: &[u8]| name.eq_ignore_ascii_case(expected);
    let op = if is(b"MSG") || is(b"HMSG") {
        let head = DeliveryLine::parse(args, is(b"HMSG")).ok_or_else(|| ProtocolError::Malformed(printable(line)))?;
        let end = line_len + head.total_len;
        return match input.get(end..end + 2) {
            None => Ok(None),
            Some(b"\r\n") => {
                let (headers, payload) = input[line_len..end].split_at(head.headers_len);
                let message = Message { subject: head.subject, sid: head.sid, reply: head.reply, headers, payload };
                Ok(Some((ServerOp::Message(message), end + 2)))
            }
            Some(_) => Err(ProtocolError::WrongLength(printable(line))),
        };
    } else if is(b"PING") {
        ServerOp::Ping
    } else if is(b"PONG") {
        ServerOp::Pong
    } else if is(b"+OK") {
        ServerOp::Ok
    } else if is(b"INFO") {
        ServerOp::Info(args.trim_ascii())
    } else if is(b"-ERR") {
        let text = args.trim_ascii();
        ServerOp::Err(text.strip_prefix(b"'").and_then(|text| text.strip_suffix(b"'")).unwrap_or(text))
    } else {
        return Err(ProtocolError::Malformed(printable(line)));
    };
    Ok(Some((op, line_len)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_is_returned_only_once_it_is_whole() {
        let message = |reply, headers, payload| {
            ServerOp::Message(Message { subject: b"a.b", sid: b"7", reply, headers, payload })
        };
        let cases: [(&[u8], ServerOp); 8] = [
            (b"MSG a.b 7 4\r\nx\r\ny\r\n", message(None, b"", b"x\r\ny")),
            (b"msg\ta.b  7 inbox 0\r\n\r\n", message(Some(b"inbox"), b"", b"")),
            (b"HMSG a.b 7 12 14\r\nNATS/1.0\r\n\r\nhi\r\n", message(None, b"NATS/1.0\r\n\r\n", b"hi")),
            (b"INFO {\"a\":1} \r\n", ServerOp::Info(b"{\"a\":1}")),
            (b"-ERR 'Stale Connection'\r\n", ServerOp::Err(b"Stale Connection")),
            (b"PING\r\n", ServerOp::Ping),
            (b"pong\r\n", ServerOp::Pong),
            (b"+OK\r\n", ServerOp::Ok),
        ];
        for (bytes, op) in cases {
            for cut in 0..bytes.len() {
                assert_eq!(parse_op(&bytes[..cut]), Ok(None));
            }
            assert_eq!(parse_op(&[bytes, b"PING\r\n"].concat()), Ok(Some((op, bytes.len()))));
        }
    }

    #[test]
    fn anything_else_is_an_error() {
        for line in ["HTTP/1.1 400 Bad", "MSG a 1", "MSG a 1 b c 2", "MSG a 1 99999999999999999999", "HMSG a 1 5 4"] {
            assert_eq!(parse_op(format!("{line}\r\n").as_bytes()), Err(ProtocolError::Malformed(line.into())));
        }
        assert_eq!(parse_op(b"MSG a 1 1\r\nxy\r\n"), Err(ProtocolError::WrongLength("MSG a 1 1".into())));
        assert_eq!(parse_op(&vec![b'x'; LINE_BYTES_MAX + 1]), Err(ProtocolError::LineTooLong));
    }
}
