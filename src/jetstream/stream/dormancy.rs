//! A stream whose account has no JetStream is dormant: nothing reaches it, and nothing in it expires or is delivered.
//!
//! Commands that were already on their way are still carried out, and what it owes the disk is still written.

use super::Stream;
use crate::jetstream::Service;
use crate::jetstream::consumer::Consumer;

impl Stream {
    /// Enters or leaves the trie, as its account now requires.
    pub fn follow_account(&mut self, service: &Service) {
        let is_served = self.tenant.is_served();
        if is_served != self.is_dormant {
            return;
        }
        self.is_dormant = false;
        let config = Some(&*self.config).filter(|_| !self.is_deaf);
        self.listen(service, config.filter(|_| !is_served), config.filter(|_| is_served));
        for id in self.consumers.ids().collect::<Vec<_>>() {
            self.listen_for(service, &self.consumers[id], is_served);
            // As after a restart, its readers must show themselves again, and have the usual time to do so.
            self.consumers[id].pulls.clear();
            self.consumers[id].active_at = 0;
            self.consumers.wake_by(id, 0);
        }
        self.is_dormant = !is_served;
    }

    pub(super) fn listen_for(&self, service: &Service, consumer: &Consumer, is_on: bool) {
        if !self.is_dormant {
            consumer.listen(service, &self.config.name, self.address, is_on);
        }
    }
}
