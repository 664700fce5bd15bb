//! Takes the requests of a mirror or a source to the API of the account that it copies from.
//!
//! A user chooses the subjects of these requests, so they go where a client's would, through mappings and imported
//! services. Only an API hears them, and only as a request to create, reset or delete a consumer. A request for another
//! domain's API crosses the links that want it.

use super::dispatch::imports::{ImportPath, ServiceRequest};
use super::dispatch::walk::Visitor;
use super::dispatch::{Backpressure, Dispatcher};
use crate::accounts::{Import, Mapped};
use crate::jetstream::Engine;
use crate::protocol::Message;
use crate::protocol::link::Forwarding;
use crate::rings::{Envelope, Origin, OriginKind};
use crate::sublist::{Group, Resolver, Target};

impl Dispatcher {
    /// Returns whether any account's API has taken the request.
    #[cold]
    pub fn send_sourcing_request(
        &mut self,
        resolver: &mut Resolver,
        request: &Message<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) -> bool {
        let mut mapped = Vec::new();
        let mappings = &self.connections.accounts.get(origin.account).mappings;
        let subject = match mappings.apply(request.subject, &mut self.connections.walk, &mut self.rng, &mut mapped) {
            Mapped::No => request.subject,
            Mapped::Renamed => &mapped,
            Mapped::Dropped => return false,
        };
        let envelope = Envelope::new(Message { subject, ..*request }, Origin { kind: OriginKind::Sourcing, ..*origin });
        ApiRequest::walk(self, resolver, &envelope, ImportPath::default(), backpressure)
    }
}

/// The visitor that gives a request to the first API on its way, and to nothing else.
struct ApiRequest<'a> {
    backpressure: &'a mut Backpressure,
    /// This account's API matches the subject, or an API beyond an import has taken the request.
    is_settled: bool,
}

impl ApiRequest<'_> {
    fn walk(
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        envelope: &Envelope<'_>,
        path: ImportPath,
        backpressure: &mut Backpressure,
    ) -> bool {
        dispatcher.walk(resolver, envelope, path, &mut ApiRequest { backpressure, is_settled: false })
    }
}

impl Visitor for ApiRequest<'_> {
    fn subscription(&mut self, _: &mut Dispatcher, _: Target, _: &Envelope<'_>) -> bool {
        false
    }

    fn group(&mut self, _: &mut Dispatcher, _: Group<'_>, _: &Envelope<'_>) -> bool {
        false
    }

    fn link(
        &mut self,
        dispatcher: &mut Dispatcher,
        link: Target,
        forwarding: Forwarding<'_>,
        envelope: &Envelope<'_>,
    ) -> bool {
        dispatcher.send_to_link(link.link(), forwarding, envelope, self.backpressure)
    }

    fn jetstream(&mut self, dispatcher: &mut Dispatcher, target: Target, envelope: &Envelope<'_>) -> bool {
        let is_taken = Engine::is_everywhere(target.sub) && !self.is_settled;
        if is_taken {
            self.is_settled = true;
            dispatcher.serve(target, envelope, self.backpressure);
        }
        is_taken
    }

    /// The API has refused the request.
    fn excluded(&mut self, _: &mut Dispatcher, _: Target, _: &Envelope<'_>) {
        self.is_settled = true;
    }

    fn stream_import(&mut self, _: &mut Dispatcher, _: &mut Resolver, _: &Import, _: &Envelope<'_>) -> bool {
        false
    }

    fn service_import(
        &mut self,
        dispatcher: &mut Dispatcher,
        resolver: &mut Resolver,
        request: &ServiceRequest<'_>,
    ) -> bool {
        let is_taken =
            !self.is_settled && dispatcher.send_request(resolver, request, self.backpressure, ApiRequest::walk);
        self.is_settled |= is_taken;
        is_taken
    }

    fn response(&mut self, _: &mut Dispatcher, _: &mut Resolver, _: &Envelope<'_>, _: ImportPath) -> bool {
        false
    }
}
