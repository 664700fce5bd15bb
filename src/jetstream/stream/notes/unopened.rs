//! An offline stream stands in for one whose files could not be opened. Its store has failed from the start, so it
//! answers everything with the cause and can be deleted. The real stream takes its place once the files open.

use std::sync::Arc;

use tracing::info;

use super::{Saved, Stream, read_stream};
use crate::base::time::Timestamp;
use crate::jetstream::api::StreamConfig;
use crate::jetstream::catalog::Identity;
use crate::jetstream::catalog::listing::Outage;
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::consumer::ConsumerTable;
use crate::jetstream::host::Host;
use crate::store::{Condition, Folder, Reader, Store};

impl Saved {
    /// `None` unless the note holds a stream's config.
    pub fn identity_in(note: &[u8]) -> Option<Identity> {
        let mut note = Reader(note);
        read_stream(note.number()?, &mut note).map(|(account, _, config)| Identity::new(&account, &config))
    }
}

impl Stream {
    pub fn offline(host: &dyn Host, place: Place, config: Arc<StreamConfig>, folder: Folder, cause: String) -> Self {
        place.listing.set_outage(Some(Outage::Offline(cause.clone())));
        let store = Store::unopened(folder, cause);
        let mut stream = Self::new(host, place, config, Timestamp::default(), store, ConsumerTable::default());
        stream.show_at_once(host);
        stream
    }

    /// Becomes the stream that has been opened for it. A deletion that is under way goes on instead.
    pub fn come_online(&mut self, host: &dyn Host, mut saved: Saved) {
        if !matches!(self.store.condition(), Condition::Failed(_)) {
            return;
        }
        let messages = saved.store.totals().messages;
        info!("Stream '{} > {}' is online again, with {messages} messages", saved.account, saved.config.name);
        if !self.is_unsubscribed {
            self.subscriptions.listen(host, Some(&self.config), None);
        }
        saved.close_import();
        host.bring_online(self.address, &saved.config);
        let place = Place {
            address: self.address,
            js_account: Arc::clone(&self.js_account),
            listing: Arc::clone(&self.listing),
        };
        let offline = std::mem::replace(self, saved.into_stream(host, place));
        self.listing.set_outage(None);
        self.inbox = offline.inbox;
        self.is_congested = offline.is_congested;
        self.senders = offline.senders;
    }
}
