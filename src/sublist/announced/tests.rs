//! Links that act only on changes come to know what a listing would tell them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::HolderKind::*;
use super::*;
use crate::base::ids::ShardId;

const ACCOUNT: AccountId = AccountId::GLOBAL;

fn board() -> ChangeBoard {
    let board = ChangeBoard::new(1);
    board.follow(ShardId(0), Audiences::ROUTES | Audiences::GATEWAYS | Audiences::LEAF_LINKS);
    board
}

fn take(board: &ChangeBoard) -> Vec<Change> {
    let mut changes = Vec::new();
    board.take(ShardId(0), &mut changes);
    changes
}

#[test]
fn every_change_that_a_viewer_would_notice_is_posted_to_it() {
    let origins: [Arc<[u8]>; 4] = [b"A", b"B", b"C", b"D"].map(|it| it[..].into());
    let mut viewers = vec![(Audiences::ROUTES, Viewer::Route { leaf: None }), (Audiences::GATEWAYS, Viewer::Gateway)];
    for (origin, is_isolated) in origins.iter().map(|it| &**it).zip([false, false, false, true]) {
        viewers.push((Audiences::ROUTES, Viewer::Route { leaf: Some(origin) }));
        viewers.push((Audiences::LEAF_LINKS, Viewer::Leaf { origin, is_isolated }));
        viewers.push((Audiences::LEAF_LINKS, Viewer::Hub { origin, is_isolated }));
    }
    let keys = [key_of(b"plain", None), key_of(b"work", Some(b"q"))];
    let (mut rng, board, mut announced) = (fastrand::Rng::with_seed(1), board(), Announced::default());
    let (mut held, mut told) = (Vec::new(), BTreeMap::new());
    for _ in 0..5000 {
        let ((key, holder), delta) = if rng.usize(..12) < held.len() {
            (held.swap_remove(rng.usize(..held.len())), -1)
        } else {
            let kind = rng.choice([Local, Alias, Route, LeafOfRoute, Leaf, Leaf, Leaf, Hub, Gateway]).unwrap();
            let origin = rng.choice(&origins).filter(|_| matches!(kind, LeafOfRoute | Leaf | Hub));
            held.push((rng.choice(&keys).unwrap(), Holder { kind, origin }));
            (held[held.len() - 1], 1)
        };
        announced.count(&board, ACCOUNT, key, holder, delta);
        let changes = take(&board);
        for (index, &(audience, viewer)) in viewers.iter().enumerate() {
            let weight = announced.get(ACCOUNT, key).map_or(0, |tally| tally.weight_for(viewer, key));
            let weight = if split_key(key).1.is_some() { weight } else { weight.min(1) };
            let is_its = |it: &Change| !matches!(viewer, Viewer::Route { leaf } if leaf != it.leaf.as_deref());
            let known = told.entry((index, key)).or_insert(0);
            if changes.iter().any(|change| change.audiences.overlap(audience) && is_its(change)) {
                *known = weight;
            }
            assert_eq!(*known, weight, "{viewer:?}");
        }
    }
}

#[test]
fn leaf_links_are_not_told_of_each_of_many_leaf_nodes_that_want_the_same() {
    let (board, mut announced, key) = (board(), Announced::default(), key_of(b"all", None));
    for number in 0..100_u8 {
        announced.count(&board, ACCOUNT, &key, Holder { kind: Leaf, origin: Some(&[number].into()) }, 1);
    }
    assert_eq!(take(&board).iter().filter(|change| change.audiences.overlap(Audiences::LEAF_LINKS)).count(), 2);
}

#[test]
fn a_shadow_lasts_while_both_the_subscription_and_the_import_do() {
    let (board, exporter, key) = (board(), AccountId(1), key_of(b"news.eu", None));
    let mut announced = Announced { is_enabled: true, ..Announced::default() };
    let weight = |announced: &Announced| announced.get(exporter, &key).map(Tally::shadow_weight);
    announced.count(&board, ACCOUNT, &key, Local.into(), 1);
    announced.add_stream_import(&board, ACCOUNT, ImportId(1), StreamImport::new(exporter, ["news.*"; 2], None));
    announced.count(&board, ACCOUNT, &key, Local.into(), 1);
    assert_eq!(weight(&announced), Some(2));
    announced.count(&board, ACCOUNT, &key, Local.into(), -1);
    announced.remove_stream_import(&board, ACCOUNT, ImportId(1));
    assert_eq!(weight(&announced), None);
}
