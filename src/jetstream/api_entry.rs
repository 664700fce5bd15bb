//! Where an API request arrives: on the shard of the client that sent it.
//!
//! One that names a stream goes on to that stream's shard over the same ring as the client's publishes, and so stays in
//! order with them. The rest are answered here, from the registry. One that creates a stream goes on once the catalog
//! has the stream.

use std::sync::Arc;

use super::Service;
use super::address::Address;
use super::api::response::{AccountInfo, INFOS_MAX, NAMES_MAX, SYSTEM_RESPONSE, StreamInfo, StreamList, Streams};
use super::api::{ApiError, Body, Endpoint, Request, StreamConfig};
use super::catalog::Proposal;
use super::catalog::account::JetStreamAccount;
use super::catalog::registry::{ListQuery, MakeStream};
use super::context::{Answer, Command, Context};
use super::stream::Stream;
use crate::base::ids::ClientId;

/// What the API has done with a request.
pub enum Reception {
    Answered,
    /// This stream is to answer.
    ForStream(Address),
    /// The request must come again once the catalog has created its stream.
    Waits(Proposal),
}

impl Context {
    pub fn receive_request(&mut self, service: &Service, command: &Command<'_>) -> Reception {
        let message = &command.message;
        let Some(endpoint) = Endpoint::find(message.subject) else { return Reception::Answered };
        let (account, kind) = (self.outputs.account, endpoint.response_type);
        let js_account = service.registry.js_account(account);
        if endpoint.is_account_purge() {
            return self.purge_account(service, command, &js_account).map_or(Reception::Answered, Reception::ForStream);
        }
        if !js_account.is_served() {
            let is_system = *js_account.name == service.config().system_account && message.subject != b"$JS.API.INFO";
            let kind = if is_system { SYSTEM_RESPONSE } else { kind };
            self.answer_now(command, &Answer::error(kind, &ApiError::not_enabled_for_account()));
            return Reception::Answered;
        }
        if let Ok(name) = str::from_utf8(endpoint.names(message.subject)[0])
            && let Some(address) = service.registry.find(account, name)
        {
            return Reception::ForStream(address);
        }
        let Some(request) =
            Request::parse(message.subject, message.headers(), message.payload(), service.settings.strict)
        else {
            return Reception::Answered;
        };
        let outcome = request.body.and_then(|body| self.serve(service, &js_account, command, kind, body));
        outcome.unwrap_or_else(|error| {
            self.answer_now(command, &Answer::error(kind, &error));
            Reception::Answered
        })
    }

    /// Serves a request that names no existing stream.
    fn serve(
        &mut self,
        service: &Service,
        js_account: &JetStreamAccount,
        command: &Command<'_>,
        kind: &'static str,
        body: Body,
    ) -> Result<Reception, ApiError> {
        let answer = match body {
            Body::StreamCreate { config, pedantic } => {
                config.check_mirror_direct()?;
                let config = config.checked(&js_account.effective_limits().streams, pedantic)?;
                return self.propose_stream(service, config, pedantic, None);
            }
            Body::StreamRestore(config) => {
                let config = config.checked(&js_account.effective_limits().streams, false)?.settle_seal();
                return self.propose_stream(service, config, false, Some(command.client));
            }
            Body::AccountInfo => Answer::new(kind, &self.account_info(service, js_account)),
            Body::StreamNames { offset, subject } => {
                let query = ListQuery { filter: subject.as_deref(), includes_offline: true, offset, limit: NAMES_MAX };
                let (page, listings) = service.registry.page(self.outputs.account, query);
                let names = listings.iter().filter_map(|listing| Some(listing.summary()?.config.name.clone()));
                Answer::new(kind, &Streams { page, streams: names.collect() })
            }
            Body::StreamList { offset, subject } => {
                Answer::new(kind, &self.list_streams(service, offset, subject.as_deref()))
            }
            _ => return Err(ApiError::stream_not_found()),
        };
        self.answer_now(command, &answer);
        Ok(Reception::Answered)
    }

    /// Asks the catalog for a new stream, which is empty unless a client is about to restore it.
    fn propose_stream(
        &mut self,
        service: &Service,
        config: StreamConfig,
        pedantic: bool,
        restorer: Option<ClientId>,
    ) -> Result<Reception, ApiError> {
        let (seed, created) = (self.random(), self.time_of_day());
        let config = Arc::new(service.check_lineage(self.outputs.account, config, pedantic)?);
        let own = Arc::clone(&config);
        let make: MakeStream = Box::new(move |host, place, folder| match restorer {
            Some(client) => Stream::to_restore(host, place, (own, client), created, (folder, seed)),
            None => Stream::create(host, place, own, created, (folder, seed)),
        });
        let creation = service.registry.propose_creation(service, self.outputs.account, config, make)?;
        creation.outcome().map_or(Ok(Reception::Waits(creation)), |outcome| outcome.map(Reception::ForStream))
    }

    fn list_streams(&self, service: &Service, offset: usize, filter: Option<&str>) -> StreamList {
        let (registry, account) = (&service.registry, self.outputs.account);
        let (page, listings) =
            registry.page(account, ListQuery { filter, includes_offline: false, offset, limit: INFOS_MAX });
        let infos = listings.iter().filter_map(|listing| listing.summary()).map(|summary| StreamInfo {
            origins: summary.gauges.read(&summary.config, self.time_of_day()),
            config: (*summary.config).clone(),
            created: summary.created,
            state: summary.state,
            domain: service.domain().into(),
            ts: self.time_of_day(),
        });
        let offline = registry.offline(account, filter, NAMES_MAX);
        StreamList {
            online: Streams { page, streams: infos.collect() },
            missing: offline.keys().cloned().collect(),
            offline,
        }
    }

    fn account_info(&self, service: &Service, js_account: &JetStreamAccount) -> AccountInfo {
        let (usage, streams, consumers) = service.registry.usage(self.outputs.account);
        AccountInfo {
            usage,
            streams,
            consumers,
            limits: js_account.effective_limits().reported(),
            domain: service.domain().into(),
            api: js_account.api.stats(),
        }
    }
}
