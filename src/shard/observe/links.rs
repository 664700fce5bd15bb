//! Surveys a shard's open links, and what the servers at their other ends want, in short steps.

use std::sync::Arc;

use super::facts::ConnFacts;
use super::survey::{BYTES_PER_COST, COPY_COST, Findings, STEP_COST_MAX};
use crate::base::ids::{AccountId, ClientId, ConnId, Via};
use crate::cluster::LinkKind;
use crate::shard::Shard;
use crate::shard::conn::connections::Connections;
use crate::shard::peer::link::{Link, OpenLink, RemoteServer};

pub struct LinkFacts {
    pub conn: ConnFacts,
    pub kind: LinkKind,
    pub via: Via,
    pub remote: RemoteServer,
    pub is_dialled: bool,
    /// That of a leaf link or a pinned route.
    pub account: Option<AccountId>,
    pub is_isolated: bool,
    pub compression: &'static str,
    /// Each account and key that the other server wants. Empty unless it was asked for.
    pub interest: Findings<(AccountId, Arc<[u8]>)>,
}

/// Finds the links of one kind, or of all.
pub fn links(kind: Option<LinkKind>, with_interest: bool) -> impl FnMut(&Shard) -> Option<Findings<LinkFacts>> + Send {
    let (mut left, mut current, mut findings) = (None, None, Findings::default());
    move |shard| {
        let (connections, mut cost) = (&shard.dispatcher.connections, 0);
        let left: &mut Vec<_> = left
            .get_or_insert_with(|| connections.links.ids().map(|id| (id, connections.table[id].client())).collect());
        while cost < STEP_COST_MAX {
            let Some(&(id, client)) = left.last() else { return Some(std::mem::take(&mut findings)) };
            cost += 4 * COPY_COST;
            let found = connections.open_link_of(id, client).filter(|(link, _)| kind.is_none_or(|it| it == link.kind));
            if let Some((link, open)) = found {
                let (facts, cursor) = current.get_or_insert_with(|| (connections.link_facts(id, link, open), None));
                for (account, key, _) in open.interest.keys_after(cursor.take()).take_while(|_| with_interest) {
                    facts.interest.keep((account, Arc::clone(key)));
                    cost += COPY_COST + key.len() / BYTES_PER_COST;
                    if cost >= STEP_COST_MAX {
                        *cursor = Some((account, Arc::clone(key)));
                        return None;
                    }
                }
            }
            left.pop();
            current.take().into_iter().for_each(|(facts, _)| findings.keep(facts));
        }
        None
    }
}

impl Connections {
    /// `None` if the link has ended, whatever has its slot now.
    fn open_link_of(&self, id: ConnId, client: ClientId) -> Option<(&Link, &OpenLink)> {
        let (_, conn) = self.table.in_slot(id.index()).filter(|(_, conn)| conn.client() == client)?;
        conn.peer.link().and_then(|link| Some((link, link.open.as_ref()?)))
    }

    fn link_facts(&self, id: ConnId, link: &Link, open: &OpenLink) -> LinkFacts {
        LinkFacts {
            conn: self.facts(id),
            kind: link.kind,
            via: open.via,
            remote: link.remote.clone(),
            is_dialled: link.dial.is_some(),
            account: link.account(),
            is_isolated: open.announcer.is_isolated(),
            compression: link.compression.mode(),
            interest: Findings::default(),
        }
    }
}
