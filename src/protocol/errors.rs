//! Every `-ERR` text, spelled as nats-server spells it because clients compare them.

use std::fmt::{self, Write};

/// What ends a connection. `Display` is for the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("unknown protocol operation")]
    UnknownOperation,
    #[error("a payload does not end in CRLF at its stated size")]
    UnterminatedPayload,
    #[error("maximum control line exceeded")]
    ControlLineTooLong,
    #[error("maximum payload exceeded: {0} bytes")]
    PayloadTooLarge(u32),
    #[error("{0} has the wrong number of arguments")]
    WrongArguments(&'static str),
    #[error("{0} has a bad size")]
    BadSize(&'static str),
    #[error("{0} is not a JSON object of the expected form")]
    BadJson(&'static str),
    #[error("HPUB from a client without header support")]
    HeadersNotSupported,
    #[error("no responders requires headers support")]
    NoRespondersNeedsHeaders,
    #[error("invalid client protocol")]
    BadProtocolLevel,
    #[error("CONNECT may not choose an account")]
    AccountChosen,
    #[error("authentication error")]
    Unauthorized,
    #[error("Authentication Timeout")]
    LoginTimeout,
    #[error("maximum account active connections exceeded")]
    TooManyAccountConnections,
    #[error("maximum subscriptions exceeded")]
    OverSubscribed,
    #[error("maximum connections exceeded")]
    TooManyConnections,
    #[error("stale connection")]
    Stale,
}

impl ProtocolError {
    /// What the client is told. Where nats-server hangs up without a word, so does corelay.
    pub fn last_words(self) -> &'static [u8] {
        match self {
            Self::UnknownOperation | Self::UnterminatedPayload => b"-ERR 'Unknown Protocol Operation'\r\n",
            Self::ControlLineTooLong => b"-ERR 'maximum control line exceeded'\r\n",
            Self::PayloadTooLarge(_) => b"-ERR 'Maximum Payload Violation'\r\n",
            Self::NoRespondersNeedsHeaders => b"-ERR 'no responders requires headers support'\r\n",
            Self::BadProtocolLevel => b"-ERR 'invalid client protocol'\r\n",
            Self::AccountChosen | Self::Unauthorized => b"-ERR 'Authorization Violation'\r\n",
            Self::LoginTimeout => b"-ERR 'Authentication Timeout'\r\n",
            Self::TooManyAccountConnections => b"-ERR 'maximum account active connections exceeded'\r\n",
            Self::OverSubscribed => b"-ERR 'maximum subscriptions exceeded'\r\n",
            Self::TooManyConnections => b"-ERR 'maximum connections exceeded'\r\n",
            Self::Stale => b"-ERR 'Stale Connection'\r\n",
            Self::WrongArguments(_) | Self::BadSize(_) | Self::BadJson(_) | Self::HeadersNotSupported => b"",
        }
    }
}

/// What costs a client one operation and leaves it connected. `Display` is the text inside `-ERR '…'`.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum Refusal<'a> {
    #[error("Invalid Subject")]
    InvalidFilter,
    #[error("Invalid Publish Subject")]
    InvalidPublishSubject,
    #[error("maximum subscriptions exceeded")]
    TooManySubscriptions,
    #[error("Permissions Violation for Subscription to {}, too many tokens", Quoted(.0))]
    TooManyTokens(&'a [u8]),
    /// The filter and the queue group.
    #[error("Permissions Violation for Subscription to {}{}", Quoted(.0), UsingQueue(*.1))]
    Subscription(&'a [u8], Option<&'a [u8]>),
    /// The same and the sid, of a subscription that a reload has ended.
    #[error("Permissions Violation for Subscription to {}{} (sid {})", Quoted(.0), UsingQueue(*.1), Quoted(.2))]
    Revoked(&'a [u8], Option<&'a [u8]>, &'a [u8]),
    #[error("Permissions Violation for Publish to {}", Quoted(.0))]
    Publish(&'a [u8]),
    #[error("Permissions Violation for Publish with Reply of {}", Quoted(.0))]
    ReservedReply(&'a [u8]),
}

impl Refusal<'_> {
    /// What the log says of it, in nats-server's words, if the client has tried something that it may not do.
    pub fn violation(&self) -> Option<String> {
        Some(match *self {
            Self::Publish(subject) => format!("Publish Violation - Subject {}", Quoted(subject)),
            Self::ReservedReply(reply) => format!("Publish Violation - Reply {}", Quoted(reply)),
            Self::Subscription(filter, None) => format!("Subscription Violation - Subject {}", Quoted(filter)),
            Self::Subscription(filter, Some(group)) => {
                format!("Subscription Violation - Subject {}, Queue: {}", Quoted(filter), Quoted(group))
            }
            Self::TooManyTokens(filter) => {
                format!("Subscription Violation Too Many Tokens - Subject {}", Quoted(filter))
            }
            Self::InvalidFilter | Self::InvalidPublishSubject | Self::TooManySubscriptions | Self::Revoked(..) => {
                return None;
            }
        })
    }
}

struct UsingQueue<'a>(Option<&'a [u8]>);

impl fmt::Display for UsingQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |group| write!(f, " using queue {}", Quoted(group)))
    }
}

/// A client's bytes in double quotes, escaped so that they cannot end the line.
struct Quoted<'a>(&'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '"' | '\\' | '\r' => write!(f, "{}", character.escape_default())?,
                    _ if character.is_ascii_control() => write!(f, "\\x{:02x}", u32::from(character))?,
                    _ => f.write_char(character)?,
                }
            }
            chunk.invalid().iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"))?;
        }
        f.write_char('"')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_subject_cannot_break_out_of_its_line() {
        let text = Refusal::Publish(b"$NRG.\"\r\x01\xff\xc3\xa9").to_string();
        assert_eq!(text, r#"Permissions Violation for Publish to "$NRG.\"\r\x01\xffé""#);
    }
}
