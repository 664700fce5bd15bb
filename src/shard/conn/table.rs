//! One shard's connections, by slot.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::Connection;
use crate::base::ids::{ClientId, ConnId};

/// Indexing is for an id that is known to be in use. An id that was kept across turns needs [`ConnTable::find`].
#[derive(Default)]
pub struct ConnTable(Slab<Connection>);

impl ConnTable {
    pub fn insert(&mut self, conn: Connection) -> ConnId {
        ConnId(self.0.insert(conn) as u32)
    }

    pub fn remove(&mut self, id: ConnId) -> Connection {
        self.0.remove(id.index())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the connection in this slot, unless `client` has gone and left the slot to another.
    #[inline]
    pub fn find(&self, id: ConnId, client: ClientId) -> Option<&Connection> {
        self.0.get(id.index()).filter(|conn| conn.client() == client)
    }

    pub fn find_mut(&mut self, id: ConnId, client: ClientId) -> Option<&mut Connection> {
        self.0.get_mut(id.index()).filter(|conn| conn.client() == client)
    }

    /// The end of the slots, for a task that goes through them a few at a time.
    pub fn slot_count(&self) -> usize {
        self.0.capacity()
    }

    pub fn in_slot(&self, slot: usize) -> Option<(ConnId, &Connection)> {
        Some((ConnId(slot as u32), self.0.get(slot)?))
    }

    pub fn ids(&self) -> Vec<ConnId> {
        self.0.iter().map(|(slot, _)| ConnId(slot as u32)).collect()
    }
}

impl Index<ConnId> for ConnTable {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, id: ConnId) -> &Connection {
        &self.0[id.index()]
    }
}

impl IndexMut<ConnId> for ConnTable {
    #[inline(always)]
    fn index_mut(&mut self, id: ConnId) -> &mut Connection {
        &mut self.0[id.index()]
    }
}
