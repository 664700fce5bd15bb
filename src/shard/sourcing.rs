//! The way between a stream and the origins that it copies.
//!
//! Its requests are the only messages of the broker's own that reach the API. Their subjects are a user's choice, so
//! they go where a client's would, through mappings and imported services, but nothing hears them on the way. At the
//! end only the API does, and only as a request to create, reset or delete a consumer.

use super::dispatch::imports::ImportedMessage;
use super::dispatch::{Backpressure, Dispatcher};
use crate::auth::Mapped;
use crate::jetstream::{Engine, is_request_of_a_copy};
use crate::protocol::Message;
use crate::rings::{Envelope, Origin};
use crate::sublist::{ImportTarget, Resolver, Target};

impl Dispatcher {
    /// Returns whether any account's API has taken it.
    #[cold]
    pub fn ask_origin(
        &mut self,
        resolver: &mut Resolver,
        request: &Message<'_>,
        origin: &Origin,
        backpressure: &mut Backpressure,
    ) -> bool {
        let mut mapped = Vec::new();
        let Some(subject) = self.map_in(origin.account, request.subject, &mut mapped) else { return false };
        self.approach_api(resolver, ImportedMessage::new(&Message { subject, ..*request }, b"", origin), backpressure)
    }

    fn map_in<'a>(
        &mut self,
        account: crate::base::ids::AccountId,
        subject: &'a [u8],
        mapped: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let mappings = &self.connections.settings.policy.account(account).mappings;
        match mappings.apply(subject, &mut self.connections.walk, &mut self.rng, mapped) {
            Mapped::No => Some(subject),
            Mapped::Renamed => Some(mapped),
            Mapped::Dropped => None,
        }
    }

    fn approach_api(
        &mut self,
        resolver: &mut Resolver,
        imported: ImportedMessage<'_>,
        backpressure: &mut Backpressure,
    ) -> bool {
        let ImportedMessage { message, origin, .. } = imported;
        let targets = resolver.resolve(origin.account, message.subject).plain().iter();
        let (import_targets, streams): (Vec<Target>, Vec<_>) =
            targets.filter(|target| target.sub.is_service()).partition(|target| target.sub.is_import());
        if let Some(&api) = streams.iter().find(|stream| Engine::is_everywhere(stream.sub)) {
            let is_allowed = is_request_of_a_copy(message.subject);
            if is_allowed {
                self.port.begin_message();
                self.serve(api, &Envelope { message, shared_tail: None, origin }, backpressure);
            }
            return is_allowed;
        }
        let settings = std::sync::Arc::clone(&self.connections.settings);
        self.budget.enter_imports(import_targets.len());
        let is_taken = import_targets.iter().any(|import_target| {
            let ImportTarget::Import(id) = ImportTarget::of(import_target.sub) else { return false };
            let Some(import) = settings.policy.imports.get(id) else { return false };
            let Some(service) = &import.service else { return false };
            self.within_budget(service, &imported, |this| {
                let (mut renamed, mut mapped) = (Vec::new(), Vec::new());
                import.rename.apply(message.subject, &mut this.rng, &mut renamed);
                let Some(matches) = this.map_in(import.to, &renamed, &mut mapped) else { return false };
                this.request(resolver, service, (import.to, matches), imported, backpressure, Self::approach_api)
            })
        });
        self.leave_imports(origin.account);
        is_taken
    }

    /// A copy needs both subjects of a delivery: its route, then a space and the one that it was stored under.
    #[inline(never)]
    pub fn serve_copy(
        &mut self,
        target: Target,
        envelope: &Envelope<'_>,
        destination: &[u8],
        backpressure: &mut Backpressure,
    ) {
        let mut subject = self.connections.buffers.take_vec();
        [destination, b" ", envelope.message.subject].into_iter().for_each(|part| subject.extend_from_slice(part));
        self.port.begin_message();
        self.serve(
            target,
            &Envelope { message: Message { subject: &subject, ..envelope.message }, ..*envelope },
            backpressure,
        );
        self.port.begin_message();
        self.connections.buffers.give_vec(subject);
    }
}
