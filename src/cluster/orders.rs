//! What the topology has its driver do.

use std::collections::VecDeque;
use std::sync::Arc;

use super::dial::{DialId, DialPlan, DialPurpose};
use super::refusal::LinkRefusal;
use crate::base::ids::LinkId;
use crate::config::LinkUrl;
use crate::protocol::link::LinkInfo;

#[derive(Debug)]
pub enum Order {
    /// Give the connection to a shard, or report to [`Topology::handle_dial_error`](super::Topology::handle_dial_error).
    Dial(Box<DialPlan>),
    /// Have the link's shard write this line, if the link is still open.
    Send(LinkId, Arc<[u8]>),
    Close(LinkId, LinkRefusal),
    /// Have every shard send its clients a new `INFO`.
    TellClients,
}

/// The queue needs no limit, since each event adds a few orders for each link at most, and the driver never waits long.
pub(super) struct Orders {
    pub queue: VecDeque<Order>,
    pub rng: fastrand::Rng,
    last_dial: u64,
}

impl Orders {
    pub fn new(seed: u64) -> Self {
        Self { queue: VecDeque::new(), rng: fastrand::Rng::with_seed(seed), last_dial: 0 }
    }

    /// A plan with a new id, to be completed and given to `dial`.
    pub fn plan(&mut self, url: LinkUrl, tls_name: Option<String>, purpose: DialPurpose) -> DialPlan {
        self.last_dial += 1;
        DialPlan { id: DialId(self.last_dial), url, address: None, own_addresses: Vec::new(), tls_name, purpose }
    }

    pub fn dial(&mut self, plan: DialPlan) -> DialId {
        let id = plan.id;
        self.queue.push_back(Order::Dial(Box::new(plan)));
        id
    }

    pub fn send(&mut self, links: impl IntoIterator<Item = LinkId>, info: &LinkInfo) {
        let line: Arc<[u8]> = info.line().into();
        self.queue.extend(links.into_iter().map(|link| Order::Send(link, Arc::clone(&line))));
    }

    pub fn close(&mut self, links: impl IntoIterator<Item = LinkId>, refusal: &LinkRefusal) {
        self.queue.extend(links.into_iter().map(|link| Order::Close(link, refusal.clone())));
    }
}
