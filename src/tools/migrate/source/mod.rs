//! The server that is imported from. Only requests that read are ever sent to it.
//!
//! A request that gets no answer is made again over a new connection, a few times.

mod paging;
mod snapshot;

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::paging::Pages;
use super::{Failure, settings};
use crate::base::time::Timestamp;
use crate::jetstream::standalone::{Pair, StandaloneStream};
use crate::tools::client::{ClientError, Connection, Credentials, ServerUrl, Tls, parse_answer};

const CLIENT_NAME: &str = "corelay store import";
const STREAM_NOT_FOUND: u32 = 10059;
/// New connections in a row that bring no answer.
pub const RETRIES_MAX: u32 = 3;
/// From this version on, a stream's info says how far each source has come.
const POSITIONS_SINCE: [u32; 2] = [2, 15];
/// A server lists its gaps in one answer, which must stay well within what it lets wait for a client.
const GAPS_LISTED_MAX: u64 = 500_000;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, Deserialize)]
pub struct StreamInfo {
    pub config: Value,
    pub created: Timestamp,
    pub state: State,
    /// How far each of its sources has come.
    #[serde(default)]
    pub sources: Vec<Value>,
    /// The server's time, if it says.
    pub ts: Option<Timestamp>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    pub last_ts: Timestamp,
    pub num_deleted: u64,
    pub deleted: Vec<u64>,
    /// It comes only with the list of gaps.
    pub lost: Option<Lost>,
}

/// The messages that a server knows it has lost to damage.
#[derive(Debug, Deserialize)]
pub struct Lost {
    pub msgs: Option<Vec<u64>>,
}

impl State {
    pub fn can_list_gaps(&self) -> bool {
        self.num_deleted <= GAPS_LISTED_MAX
    }

    /// Whether it holds the same messages as at an earlier time.
    pub fn is_as(&self, earlier: &Self) -> bool {
        (self.messages, self.last_seq) == (earlier.messages, earlier.last_seq)
    }
}

#[derive(Debug, Deserialize)]
pub struct ConsumerInfo {
    pub name: String,
    pub created: Timestamp,
    pub config: Value,
    pub delivered: Pair,
    pub ack_floor: Pair,
    pub num_ack_pending: u64,
    pub num_redelivered: u64,
    /// Only a cluster gives it.
    pub cluster: Option<Value>,
}

impl ConsumerInfo {
    /// Whether a later list, in the order of names, has it too, with nothing delivered or settled in between.
    pub fn stands_still_in(&self, later: &[Self]) -> bool {
        let counts = |it: &Self| (it.created, it.delivered, it.ack_floor, it.num_ack_pending, it.num_redelivered);
        later.binary_search_by(|it| it.name.cmp(&self.name)).is_ok_and(|index| counts(&later[index]) == counts(self))
    }

    /// Whether it feeds a mirror or a source.
    pub fn is_sourcing(&self) -> bool {
        self.config["sourcing"] == true
    }

    pub fn delivers_once(&self) -> bool {
        self.config["max_deliver"] == 1 && self.config["ack_policy"] != "none"
    }

    /// Whether it may still deliver a message that lies before its last delivery.
    pub fn may_have_pending(&self) -> bool {
        // Under this setting corelay holds such messages back, and does not count them as pending.
        let config = settings::of_consumer(&self.config);
        let holds_back = config.is_ok_and(|(config, _)| config.max_ack_pending_per_subject().is_some());
        self.num_ack_pending > 0 || holds_back && self.ack_floor != self.delivered
    }

    /// Whether any message may be pending, or out of deliveries.
    pub fn may_have_unsettled(&self) -> bool {
        self.num_redelivered > 0 || self.delivers_once() && self.delivered.consumer_seq > 0 || self.may_have_pending()
    }
}

#[derive(Deserialize)]
struct Page<T> {
    total: usize,
    #[serde(alias = "streams", alias = "consumers")]
    members: Option<Vec<T>>,
    /// Those whose servers did not answer.
    missing: Option<Vec<String>>,
}

pub struct Source {
    url: ServerUrl,
    tls: Tls,
    timeout: Duration,
    pub(super) connection: Connection,
    inbox: String,
    replies: u64,
    account: Option<String>,
    identity: String,
}

/// Whether the server has gone, or never answers, so that other streams would fare no better.
pub fn is_out_of_reach(error: &ClientError) -> bool {
    use ClientError::*;
    matches!(error, Connect(_) | Closed | Io(_) | Tls(_) | Login(_) | NoInfo | Protocol(_))
}

/// Whether it may go better on a new connection.
pub fn may_pass(error: &ClientError) -> bool {
    use ClientError::*;
    match error {
        Server(text) => !text.to_ascii_lowercase().starts_with("permissions"),
        // A cluster is choosing a leader.
        Refused { code, .. } => *code == 10008,
        error => matches!(error, Connect(_) | Timeout(_) | Closed | Io(_) | Tls(_) | Protocol(_)),
    }
}

impl Source {
    pub fn connect(url: ServerUrl, tls: Tls, timeout: Duration) -> Result<Self, ClientError> {
        let inbox = format!("_INBOX.{}", std::iter::repeat_with(fastrand::alphanumeric).take(22).collect::<String>());
        let connection = open(&url, &tls, timeout, &inbox)?;
        let mut source =
            Self { url, tls, timeout, connection, inbox, replies: 0, account: None, identity: String::new() };
        // A user need not be allowed to ask this.
        let user = source
            .request_once("$SYS.REQ.USER.INFO", b"")
            .ok()
            .and_then(|it| serde_json::from_slice::<Value>(&it).ok());
        source.account = user.and_then(|user| Some(user["data"]["account"].as_str()?.into()));
        let address = format!("{}:{}", source.url.host.to_ascii_lowercase(), source.url.port);
        source.identity = match (&source.account, &source.url.credentials) {
            (Some(account), _) => format!("{address}, account {account}"),
            (None, Credentials::Password { user, .. }) => format!("{address}, user {user}"),
            (None, credentials) => {
                credentials.public_key().map_or(address.clone(), |key| format!("{address}, user {key}"))
            }
        };
        Ok(source)
    }

    /// The account there, if the server says.
    pub fn account(&self) -> Option<&str> {
        self.account.as_deref()
    }

    /// The address and the account. It holds no secret.
    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// Whether a stream's info would say so if one of its sources had stored anything.
    pub(super) fn reports_positions(&self) -> bool {
        let numbers = self.connection.info().version.split('.').map_while(|number| number.parse::<u32>().ok());
        numbers.ge(POSITIONS_SINCE)
    }

    /// Answers to earlier requests never come on it.
    pub(super) fn new_reply(&mut self) -> String {
        self.replies += 1;
        format!("{}.{}", self.inbox, self.replies)
    }

    /// Gives `error` back once it has tried often enough. `retries` counts the tries since the last answer.
    pub(super) fn recover(&mut self, mut error: ClientError, retries: &mut u32) -> Result<(), ClientError> {
        while may_pass(&error) && *retries < RETRIES_MAX {
            std::thread::sleep(RETRY_PAUSE * (*retries).pow(2));
            *retries += 1;
            match self.reconnect() {
                Ok(()) => return Ok(()),
                Err(cause) => error = cause,
            }
        }
        Err(error)
    }

    fn reconnect(&mut self) -> Result<(), ClientError> {
        self.connection = open(&self.url, &self.tls, self.timeout, &self.inbox)?;
        Ok(())
    }

    fn request_once(&mut self, subject: &str, body: &[u8]) -> Result<Vec<u8>, ClientError> {
        let reply = self.new_reply();
        self.connection.request(subject.as_bytes(), reply.as_bytes(), b"", body)
    }

    pub(super) fn ask<T: DeserializeOwned>(&mut self, endpoint: &str, body: &Value) -> Result<T, ClientError> {
        if endpoint.contains(|c: char| c.is_ascii_whitespace() || c.is_control()) {
            return Err(ClientError::Answer("a name with white space in it".into()));
        }
        let (subject, body, mut retries) = (format!("$JS.API.{endpoint}"), body.to_string(), 0);
        loop {
            match self.request_once(&subject, body.as_bytes()).and_then(|answer| parse_answer(&answer)) {
                Err(error) => self.recover(error, &mut retries)?,
                answer => return answer,
            }
        }
    }

    fn all_pages<T: DeserializeOwned>(
        &mut self,
        endpoint: &str,
        name_of: fn(&T) -> &String,
    ) -> Result<Vec<T>, ClientError> {
        let mut pages = Pages::new();
        while let Some(offset) = pages.poll_offset() {
            let Page { total, members, missing } = self.ask(endpoint, &json!({"offset": offset}))?;
            if let Some(name) = missing.iter().flatten().next() {
                return Err(ClientError::Status(format!("that {} is offline", name.escape_debug())));
            }
            let named = members.into_iter().flatten().map(|member| (name_of(&member).clone(), member));
            pages.handle_page(named.collect(), total).map_err(|error| ClientError::Answer(error.to_string()))?;
        }
        Ok(pages.into_members())
    }

    pub(super) fn stream_names(&mut self) -> Result<Vec<String>, ClientError> {
        self.all_pages("STREAM.NAMES", |name| name)
    }

    /// In the order of their names.
    pub(super) fn consumers(&mut self, stream: &str) -> Result<Vec<ConsumerInfo>, ClientError> {
        self.all_pages(&format!("CONSUMER.LIST.{stream}"), |info: &ConsumerInfo| &info.name)
    }

    /// `None` only if the server says that there is no such stream.
    pub(super) fn stream_info(&mut self, stream: &str, lists_gaps: bool) -> Result<Option<StreamInfo>, ClientError> {
        match self.ask(&format!("STREAM.INFO.{stream}"), &json!({"deleted_details": lists_gaps})) {
            Err(ClientError::Refused { code: STREAM_NOT_FOUND, .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// For a stream that is being imported, and so should be there.
    pub(super) fn info(&mut self, stream: &str, lists_gaps: bool) -> Result<StreamInfo, Failure> {
        let removed = || Failure::Refused("the source removed it during the import".into());
        self.stream_info(stream, lists_gaps)?.ok_or_else(removed)
    }

    /// The same, for the very stream that `copy` was made from.
    pub(super) fn info_of_copy(
        &mut self,
        copy: &StandaloneStream<'_>,
        lists_gaps: bool,
    ) -> Result<StreamInfo, Failure> {
        let info = Some(self.info(&copy.config().name, lists_gaps)?).filter(|info| info.created == copy.created());
        info.ok_or_else(|| Failure::Refused("the source recreated it during the import".into()))
    }
}

fn open(url: &ServerUrl, tls: &Tls, timeout: Duration, inbox: &str) -> Result<Connection, ClientError> {
    let mut connection = Connection::open(url, tls, CLIENT_NAME, timeout)?;
    connection.round_trip(format!("SUB {inbox}.> 1\r\n").as_bytes()).map(|()| connection)
}
