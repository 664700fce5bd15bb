//! Where an API request arrives: on the shard of the client that sent it.
//!
//! One that names a stream goes on to that stream's shard over the same ring as the client's publishes, and so stays in
//! order with them. The rest are answered here, from the registry.

use std::sync::Arc;

use super::address::{Address, Door};
use super::context::{Answer, Command, Context};
use super::post::{Parts, Way};
use super::schema::response::{AccountLimits, INFOS_MAX, NAMES_MAX, Page, StreamInfo, Streams};
use super::schema::{ApiError, Body, Endpoint, PubAck, Request, StreamConfig, Timestamp, status};
use super::stream::Stream;

impl Context {
    /// Returns the stream that is to answer, if this did not.
    pub fn receive_request(&mut self, command: &Command<'_>) -> Option<Address> {
        let (message, service) = (&command.message, Arc::clone(&self.service));
        let endpoint = Endpoint::find(message.subject)?;
        if let Ok(name) = str::from_utf8(endpoint.names(message.subject)[0])
            && let Some(address) = service.registry.find(name)
        {
            return Some(address);
        }
        let request = Request::parse(message.subject, message.headers(), message.payload(), service.settings.strict)?;
        let kind = endpoint.response_type;
        let answer = match request.body {
            Ok(Body::StreamCreate { config, pedantic }) => match self.create_stream(*config, pedantic) {
                Ok(address) => return Some(address),
                Err(error) => Answer::error(kind, &error),
            },
            Ok(Body::AccountInfo) => Answer::new(kind, &service.registry.account_info(self.account_limits())),
            Ok(Body::StreamNames { offset, subject }) => {
                let cards = service.registry.cards(subject.as_deref());
                let page = Page::new(cards.len(), offset, NAMES_MAX);
                Answer::new(kind, &Streams { page, streams: page.select(&cards).map(|it| &it.config.name).collect() })
            }
            Ok(Body::StreamList { offset, subject }) => {
                let cards = service.registry.cards(subject.as_deref());
                let (page, ts) = (Page::new(cards.len(), offset, INFOS_MAX), Timestamp(self.now));
                let infos = page.select(cards).map(|card| StreamInfo {
                    config: (*card.config).clone(),
                    created: card.created,
                    state: card.state,
                    ts,
                });
                Answer::new(kind, &Streams { page, streams: infos.collect() })
            }
            Ok(_) => Answer::error(kind, &ApiError::stream_not_found()),
            Err(error) => Answer::error(kind, &error),
        };
        self.answer_now(command, &answer);
        None
    }

    fn create_stream(&mut self, config: StreamConfig, pedantic: bool) -> Result<Address, ApiError> {
        let (seed, created, service) = (self.random(), Timestamp(self.now), &self.service);
        let config = Arc::new(config.checked(&service.stream_defaults, pedantic)?);
        let make = |place, folder| Stream::create(service, place, Arc::clone(&config), created, (folder, seed));
        service.registry.find_or_create(Arc::clone(&config), make)
    }

    fn account_limits(&self) -> AccountLimits {
        let settings = &self.service.settings;
        let or_none = |limit: Option<u64>| limit.map_or(-1, |limit| limit.try_into().unwrap_or(i64::MAX));
        AccountLimits {
            memory_max_stream_bytes: or_none(settings.max_memory_stream_bytes),
            storage_max_stream_bytes: or_none(settings.max_file_stream_bytes),
            ..AccountLimits::default()
        }
    }

    /// Deals with a message whose stream was deleted while it was on its way.
    pub fn turn_away(&mut self, Command { door, message, .. }: &Command<'_>) {
        let to_sender = Parts { route: message.reply(), ..Parts::default() };
        match door {
            Door::Request | Door::Api => {
                let (route, reply, headers, payload) =
                    (message.subject, message.reply(), message.headers(), message.payload());
                self.post.push(Way::Resubmit, Parts { route, reply, headers, payload, ..Parts::default() });
            }
            Door::Publish => {
                let mut payload = Vec::new();
                PubAck::new("").write_error(&mut payload, &ApiError::stream_not_found());
                self.post.push(Way::Publish, Parts { payload: &payload, ..to_sender });
            }
            Door::Pull => self.post.push(Way::Publish, Parts { headers: status::CONSUMER_DELETED, ..to_sender }),
            Door::Ack | Door::DirectGet => {
                self.post.push(Way::Publish, Parts { headers: status::UNAVAILABLE, ..to_sender })
            }
            Door::FlowControl | Door::Interest => {}
        }
    }
}
