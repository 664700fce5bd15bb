//! An offline stream stands in for one whose files could not be opened. Its store has failed from the start, so it
//! answers everything with the cause and can be deleted. The real stream takes its place once the files open.

use std::sync::Arc;

use tracing::info;

use super::state::{StreamDefinition, StreamState};
use super::{RecoveredStream, Role, Stream};
use crate::base::time::Timestamp;
use crate::jetstream::api::StreamConfig;
use crate::jetstream::catalog::listing::Outage;
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::host::Host;
use crate::store::{Condition, Folder, Store};

impl Stream {
    pub fn offline(host: &dyn Host, place: Place, config: Arc<StreamConfig>, folder: Folder, cause: String) -> Self {
        place.listing.set_outage(Some(Outage::Offline(cause.clone())));
        let account = place.js_account.name.to_string();
        let mut state = StreamState::in_memory(StreamDefinition { account, created: Timestamp::ZERO, config });
        state.replace_store(Store::unopened(folder, cause));
        let mut stream = Self::new(host, place, state, Role::Offline);
        stream.show_at_once(host);
        stream
    }

    /// Becomes the stream that has been opened for it. A deletion that is under way goes on instead.
    pub fn come_online(&mut self, host: &dyn Host, mut saved: RecoveredStream) {
        if !matches!(self.state.store().condition(), Condition::Failed(_)) {
            return;
        }
        let messages = saved.state.store().totals().messages;
        info!(
            "Stream '{} > {}' is online again, with {messages} messages",
            saved.state.account(),
            saved.state.config().name
        );
        self.release_subjects(host);
        saved.close_import();
        host.bring_online(self.address, saved.state.config());
        let place = Place {
            address: self.address,
            js_account: Arc::clone(&self.js_account),
            listing: Arc::clone(self.summaries.listing()),
        };
        let offline = std::mem::replace(self, Self::open(host, place, saved));
        self.summaries.listing().set_outage(None);
        self.inbox = offline.inbox;
        self.congestion = offline.congestion;
    }
}
