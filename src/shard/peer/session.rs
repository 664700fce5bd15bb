//! The state of the client protocol on one connection: the decoder, the handshake, the options and the subscriptions.

use crate::protocol::{ClientMetadata, ConnectOptions, Credentials, Decoder, ProtocolError};
use crate::shard::subscriptions::Sids;

#[derive(Default)]
pub struct Session {
    /// The subscriptions, by the ids that the client chose.
    pub sids: Sids,
    decoder: Decoder,
    handshake: Handshake,
    options: ConnectOptions,
    /// `None` if the client has said nothing about itself.
    metadata: Option<Box<ClientMetadata>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Handshake {
    /// The protocol has not begun.
    #[default]
    Accepted,
    /// The client has been sent `INFO`.
    Greeted,
    /// It has sent `CONNECT`.
    Connected,
    /// It has had the first `PONG` after its `CONNECT`.
    Confirmed,
}

impl Session {
    /// For a peer that wants no `+OK`.
    pub(super) fn quiet() -> Self {
        Self { options: ConnectOptions { verbose: false, ..ConnectOptions::default() }, ..Self::default() }
    }

    #[inline(always)]
    pub fn options(&self) -> &ConnectOptions {
        &self.options
    }

    pub fn metadata(&self) -> Option<&ClientMetadata> {
        self.metadata.as_deref()
    }

    #[inline]
    pub(super) fn decoder(&mut self) -> &mut Decoder {
        &mut self.decoder
    }

    pub(super) fn partial_len(&self) -> usize {
        self.decoder.partial_len()
    }

    #[inline]
    pub(super) fn is_greeted(&self) -> bool {
        self.handshake != Handshake::Accepted
    }

    pub(super) fn awaits_connect(&self) -> bool {
        self.handshake == Handshake::Greeted
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.handshake == Handshake::Confirmed
    }

    /// Whether the client may be sent another `INFO` now.
    pub fn takes_info(&self) -> bool {
        self.is_confirmed() && self.options.takes_info_updates
    }

    pub(super) fn note_greeting(&mut self) {
        self.handshake = Handshake::Greeted;
    }

    pub(super) fn await_transport(&mut self) {
        self.handshake = Handshake::Accepted;
    }

    /// Applies a `CONNECT` over what earlier ones gave, the credentials included. Returns whether it is the first.
    pub(super) fn handle_connect(
        &mut self,
        json: &[u8],
        server_has_headers: bool,
        credentials: &mut Credentials,
    ) -> Result<bool, ProtocolError> {
        let mut metadata = self.metadata.take().unwrap_or_default();
        self.options = self.options.updated(json, server_has_headers, (&mut metadata, credentials))?;
        self.metadata = Some(metadata).filter(|metadata| **metadata != ClientMetadata::default());
        let is_first = self.awaits_connect();
        if is_first {
            self.handshake = Handshake::Connected;
        }
        Ok(is_first)
    }

    /// Call when a `PONG` has been sent. Returns whether an `INFO` about the client's account must follow it.
    pub(super) fn note_pong_sent(&mut self) -> bool {
        let is_first = self.handshake == Handshake::Connected;
        if is_first {
            self.handshake = Handshake::Confirmed;
        }
        is_first && self.takes_info()
    }

    /// Completes the handshake of the broker's own client, which sends no `CONNECT`.
    pub fn confirm_internal(&mut self) {
        self.handshake = Handshake::Confirmed;
        self.options = ConnectOptions { verbose: false, pedantic: false, echo: false, headers: true, ..self.options };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect(session: &mut Session, json: &str) -> bool {
        session.handle_connect(json.as_bytes(), true, &mut Credentials::default()).unwrap()
    }

    #[test]
    fn only_the_first_pong_after_connect_is_followed_by_an_info() {
        let mut session = Session::default();
        session.note_greeting();
        assert!(!session.note_pong_sent());
        connect(&mut session, r#"{"protocol":1}"#);
        assert!(!session.takes_info());
        assert_eq!([session.note_pong_sent(), session.note_pong_sent()], [true, false]);
        assert!(session.takes_info());
    }

    #[test]
    fn a_later_connect_changes_only_what_it_names() {
        let mut session = Session::default();
        session.note_greeting();
        assert!(connect(&mut session, r#"{"name":"billing","echo":false}"#));
        assert!(!connect(&mut session, r#"{"verbose":false}"#));
        assert_eq!(&*session.metadata().unwrap().name, "billing");
        assert!(!session.options().echo && !session.options().verbose);
    }
}
