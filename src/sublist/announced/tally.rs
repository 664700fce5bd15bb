//! Who holds one key, and which servers are told of whom. Every rule about that is in this file.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Audiences;

/// Each leaf link has a subscription under this. A server that is told of its own has found a loop.
pub const LOOP_DETECTION_PREFIX: &[u8] = b"$LDS.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HolderKind {
    /// A client or a stream of this server.
    Local,
    /// A subscriber here, or at a leaf node, whose account imports the subject as a stream.
    Shadow,
    /// An imported service or a mapping. Every server of a cluster has its own, so only leaf links are told.
    Alias,
    Route,
    /// A leaf node of another server in the cluster.
    LeafOfRoute,
    Leaf,
    Hub,
    Gateway,
}

use HolderKind::*;

impl HolderKind {
    /// As what it counts in the accounts whose streams its own imports. Routes and gateways count their own shadows.
    pub(super) fn shadow(self) -> Option<Self> {
        match self {
            Local | Leaf => Some(Shadow),
            Hub => Some(Alias),
            Shadow | Alias | Route | LeafOfRoute | Gateway => None,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Holder<'a> {
    pub kind: HolderKind,
    /// The cluster at the other end of a leaf link, for the three kinds that have one.
    pub origin: Option<&'a Arc<[u8]>>,
}

impl From<HolderKind> for Holder<'_> {
    fn from(kind: HolderKind) -> Self {
        Self { kind, origin: None }
    }
}

/// Whom a link tells.
#[derive(Debug, Clone, Copy)]
pub enum Viewer<'a> {
    /// A route hears of this server's own interest, and of each leaf cluster's apart.
    Route {
        leaf: Option<&'a [u8]>,
    },
    Gateway,
    /// An isolated link hears of nobody behind another leaf link.
    Leaf {
        origin: &'a [u8],
        is_isolated: bool,
    },
    Hub {
        origin: &'a [u8],
        is_isolated: bool,
    },
}

const SEEN_BY_GATEWAYS: &[HolderKind] = &[Local, Shadow, Route, LeafOfRoute, Leaf];

type OriginWeight = (HolderKind, Arc<[u8]>, u64);

/// The weights under one key: a group's members, or else the subscriptions.
#[derive(Default)]
pub struct Tally {
    by_kind: [u64; 8],
    /// The parts of those that have an origin, in order.
    by_origin: SmallVec<[OriginWeight; 0]>,
}

impl Tally {
    pub(super) fn is_empty(&self) -> bool {
        self.by_kind == [0; 8]
    }

    fn sum(&self, kinds: &[HolderKind]) -> u64 {
        kinds.iter().map(|&kind| self.by_kind[kind as usize]).sum()
    }

    fn find(&self, kind: HolderKind, origin: &[u8]) -> Result<usize, usize> {
        self.by_origin.binary_search_by(|(other_kind, other, _)| (*other_kind, &**other).cmp(&(kind, origin)))
    }

    fn of_origin(&self, kind: HolderKind, origin: &[u8]) -> u64 {
        self.find(kind, origin).map_or(0, |at| self.by_origin[at].2)
    }

    fn origins_of(&self, kind: HolderKind) -> impl Iterator<Item = &[u8]> {
        let start = self.by_origin.partition_point(|&(other, ..)| other < kind);
        self.by_origin[start..].iter().take_while(move |&&(other, ..)| other == kind).map(|(_, origin, _)| &**origin)
    }

    /// The clusters of this server's own leaf nodes that hold the key.
    pub fn leaves(&self) -> impl Iterator<Item = &[u8]> {
        self.origins_of(Leaf)
    }

    pub(super) fn shadows(&self) -> [(HolderKind, u64); 2] {
        [(Shadow, self.sum(&[Local, Leaf])), (Alias, self.sum(&[Hub]))]
    }

    pub(in crate::sublist) fn shadow_weight(&self) -> u64 {
        self.sum(&[Shadow])
    }

    /// The weight that a server should be told.
    pub fn weight_for(&self, viewer: Viewer<'_>, key: &[u8]) -> u32 {
        let (kinds, origin): (&[_], _) = match viewer {
            Viewer::Route { leaf: None } => (&[Local, Shadow], None),
            Viewer::Route { leaf: Some(leaf) } => return self.of_origin(Leaf, leaf).try_into().unwrap_or(u32::MAX),
            Viewer::Gateway => (SEEN_BY_GATEWAYS, None),
            Viewer::Leaf { is_isolated: true, .. } => (&[Local, Shadow, Alias, Route, Gateway], None),
            Viewer::Leaf { origin, .. } => {
                (&[Local, Shadow, Alias, Route, Gateway, LeafOfRoute, Leaf, Hub], Some(origin))
            }
            Viewer::Hub { is_isolated: true, .. } => (&[Local, Shadow, Alias], None),
            Viewer::Hub { origin, .. } if key.starts_with(LOOP_DETECTION_PREFIX) => (&[Leaf, Hub], Some(origin)),
            Viewer::Hub { origin, .. } => (&[Local, Shadow, Alias, Leaf], Some(origin)),
        };
        let own: u64 = origin.map_or(0, |origin| kinds.iter().map(|&kind| self.of_origin(kind, origin)).sum());
        (self.sum(kinds) - own).try_into().unwrap_or(u32::MAX)
    }

    /// Returns who may have to be told.
    pub(super) fn add(&mut self, Holder { kind, origin }: Holder<'_>, delta: i64, is_group: bool) -> Audiences {
        let add = |weight: &mut u64| {
            let before = *weight;
            *weight = before.checked_add_signed(delta).expect("a holder takes back no more than it has added");
            is_group || (before == 0) != (*weight == 0)
        };
        let gateways_saw_any = self.sum(SEEN_BY_GATEWAYS) > 0;
        let mut is_news = add(&mut self.by_kind[kind as usize]);
        if let Some(origin) = origin {
            let at = self.find(kind, origin).unwrap_or_else(|at| {
                self.by_origin.insert(at, (kind, Arc::clone(origin), 0));
                at
            });
            is_news = add(&mut self.by_origin[at].2);
            if self.by_origin[at].2 == 0 {
                self.by_origin.remove(at);
            }
        }
        // Whoever would hear of this holder also hears of a local one, and of one of two others of its kind.
        let is_outshone = kind != Local && self.by_kind[Local as usize] > 0
            || self.origins_of(kind).filter(|&other| Some(other) != origin.map(|it| &**it)).nth(1).is_some();
        let gateways_see_change = is_group || gateways_saw_any != (self.sum(SEEN_BY_GATEWAYS) > 0);
        Audiences::ROUTES.only_if(is_news && matches!(kind, Local | Shadow | Leaf))
            | Audiences::GATEWAYS.only_if(gateways_see_change && SEEN_BY_GATEWAYS.contains(&kind))
            | Audiences::LEAF_LINKS.only_if(is_news && (is_group || !is_outshone))
    }
}
