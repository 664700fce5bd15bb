//! Why a connection ended, in the words of nats-server's monitoring and events.

use super::ProtocolError;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    #[error("Client Closed")]
    ClientClosed,
    #[error("Authentication Timeout")]
    AuthenticationTimeout,
    #[error("Authentication Failure")]
    AuthenticationFailure,
    #[error("TLS Handshake Failure")]
    TlsHandshakeFailure,
    #[error("Slow Consumer (Pending Bytes)")]
    SlowConsumerPendingBytes,
    #[error("Slow Consumer (Write Deadline)")]
    SlowConsumerWriteDeadline,
    #[error("Write Error")]
    WriteError,
    #[error("Parse Error")]
    ParseError,
    #[error("Stale Connection")]
    Stale,
    #[error("Protocol Violation")]
    ProtocolViolation,
    #[error("Bad Client Protocol Version")]
    BadProtocolLevel,
    #[error("Maximum Connections Exceeded")]
    TooManyConnections,
    #[error("Maximum Account Connections Exceeded")]
    TooManyAccountConnections,
    #[error("Maximum Message Payload Exceeded")]
    PayloadTooLarge,
    #[error("Maximum Control Line Exceeded")]
    ControlLineTooLong,
    #[error("Maximum Subscriptions Exceeded")]
    TooManySubscriptions,
    #[error("No Responders Requires Headers")]
    NoRespondersNeedsHeaders,
    #[error("Server Shutdown")]
    ServerShutdown,
    #[error("Kicked")]
    Kicked,
    #[error("Proxy Not Trusted")]
    ProxyNotTrusted,
    #[error("Proxy Required")]
    ProxyRequired,
    #[error("Incorrect Port")]
    WrongPort,
    #[error("Duplicate Route")]
    DuplicateRoute,
    #[error("Route Removed")]
    RouteRemoved,
    #[error("Cluster Name Conflict")]
    ClusterNameConflict,
    #[error("Cluster Names Identical")]
    ClusterNamesIdentical,
    #[error("Duplicate Server Name")]
    DuplicateServerName,
    #[error("Duplicate Remote LeafNode Connection")]
    DuplicateLeaf,
    #[error("Minimum Version Required")]
    MinimumVersionRequired,
    #[error("Wrong Gateway")]
    WrongGateway,
    #[error("Missing Account")]
    MissingAccount,
}

impl CloseReason {
    /// Whether the client was turned away for what it showed, or failed to show.
    pub fn is_failed_login(self) -> bool {
        matches!(self, Self::AuthenticationFailure | Self::ProxyNotTrusted | Self::ProxyRequired)
    }
}

impl From<ProtocolError> for CloseReason {
    fn from(error: ProtocolError) -> Self {
        use ProtocolError::*;
        match error {
            UnknownOperation | UnterminatedPayload | WrongArguments(_) | BadSize(_) | BadJson(_)
            | HeadersNotSupported => Self::ProtocolViolation,
            ControlLineTooLong => Self::ControlLineTooLong,
            PayloadTooLarge(_) => Self::PayloadTooLarge,
            NoRespondersNeedsHeaders => Self::NoRespondersNeedsHeaders,
            BadProtocolLevel => Self::BadProtocolLevel,
            AccountChosen | Unauthorized => Self::AuthenticationFailure,
            LoginTimeout => Self::AuthenticationTimeout,
            TooManyAccountConnections => Self::TooManyAccountConnections,
            OverSubscribed => Self::TooManySubscriptions,
            TooManyConnections => Self::TooManyConnections,
            Stale => Self::Stale,
        }
    }
}
