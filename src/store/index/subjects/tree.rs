//! A sorted list in which every change and search takes logarithmic time, and moves a few KiB at most.
//!
//! It is a B+ tree whose branches know each child's last item and length. The caller supplies the ordering with each
//! call, so an item can stand for a key that is stored elsewhere. `BTreeSet` can neither do that nor count the items
//! before a key.

const LEAF_ITEMS_MAX: usize = 256;
const BRANCH_CHILDREN_MAX: usize = 64;
/// A leaf's memory grows and shrinks by this many items, so that little of it is ever unused.
const LEAF_STEP: usize = 16;

pub struct Tree<T> {
    root: Node<T>,
    len: usize,
}

/// Only the root node may be empty.
enum Node<T> {
    Leaf(Vec<T>),
    Branch(Vec<Child<T>>),
}

struct Child<T> {
    last: T,
    len: usize,
    node: Node<T>,
}

/// Each `is_before` must be true for a prefix of the items and false for the rest, as for `partition_point`.
impl<T: Copy + PartialEq> Tree<T> {
    pub fn from_sorted(items: impl ExactSizeIterator<Item = T>) -> Self {
        let len = items.len();
        let mut level: Vec<_> = split_evenly(items, LEAF_ITEMS_MAX).map(Node::Leaf).collect();
        while level.len() > 1 {
            level = split_evenly(level.into_iter().map(Child::new), BRANCH_CHILDREN_MAX).map(Node::Branch).collect();
        }
        Self { root: level.pop().unwrap_or_default(), len }
    }

    /// Inserts `item` after the items for which `is_before` holds.
    pub fn insert(&mut self, item: T, is_before: impl Fn(T) -> bool) {
        self.root.insert(item, &is_before);
        self.len += 1;
        if let Some(upper) = self.root.split_if_overfull() {
            let lower = std::mem::take(&mut self.root);
            self.root = Node::Branch(vec![Child::new(lower), Child::new(upper)]);
        }
    }

    /// Removes `item`, which must follow the items for which `is_before` holds. Returns whether it was there.
    pub fn remove(&mut self, item: T, is_before: impl Fn(T) -> bool) -> bool {
        let was_there = self.root.remove(item, &is_before);
        self.len -= usize::from(was_there);
        if let Node::Branch(children) = &mut self.root
            && let [only] = &mut children[..]
        {
            self.root = std::mem::take(&mut only.node);
        }
        was_there
    }

    /// Counts the items for which `is_before` holds.
    pub fn rank(&self, is_before: impl Fn(T) -> bool) -> usize {
        let (mut node, mut rank) = (&self.root, 0);
        loop {
            match node {
                Node::Leaf(items) => return rank + items.partition_point(|&item| is_before(item)),
                Node::Branch(children) => {
                    let place = place_among(children, &is_before);
                    rank += children[..place].iter().map(|child| child.len).sum::<usize>();
                    node = &children[place].node;
                }
            }
        }
    }

    /// Returns the item of this rank and some that follow it. The result is empty only beyond the last item.
    pub fn run_at(&self, mut rank: usize) -> &[T] {
        let mut node = &self.root;
        loop {
            match node {
                Node::Leaf(items) => return items.get(rank..).unwrap_or_default(),
                Node::Branch(children) => {
                    let mut place = 0;
                    while place + 1 < children.len() && rank >= children[place].len {
                        rank -= children[place].len;
                        place += 1;
                    }
                    node = &children[place].node;
                }
            }
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// Finds the child with the first item for which `is_before` is false, or else the last child.
fn place_among<T: Copy>(children: &[Child<T>], is_before: &impl Fn(T) -> bool) -> usize {
    children[..children.len() - 1].partition_point(|child| is_before(child.last))
}

/// Splits into parts of at most `len_max`. Unless there is only one part, each has at least half that.
fn split_evenly<E>(mut all: impl ExactSizeIterator<Item = E>, len_max: usize) -> impl Iterator<Item = Vec<E>> {
    (1..=all.len().div_ceil(len_max)).rev().map(move |parts_left| {
        let len = all.len().div_ceil(parts_left);
        all.by_ref().take(len).collect()
    })
}

fn split_upper_half<E>(all: &mut Vec<E>, len_max: usize) -> Option<Vec<E>> {
    (all.len() > len_max).then(|| {
        let upper = all.split_off(all.len() / 2);
        all.shrink_to_fit();
        upper
    })
}

impl<T: Copy + PartialEq> Child<T> {
    fn new(node: Node<T>) -> Self {
        Self { last: node.last(), len: node.len(), node }
    }
}

impl<T> Default for Node<T> {
    fn default() -> Self {
        Self::Leaf(Vec::new())
    }
}

impl<T: Copy + PartialEq> Node<T> {
    fn len(&self) -> usize {
        match self {
            Self::Leaf(items) => items.len(),
            Self::Branch(children) => children.iter().map(|child| child.len).sum(),
        }
    }

    fn last(&self) -> T {
        match self {
            Self::Leaf(items) => items[items.len() - 1],
            Self::Branch(children) => children[children.len() - 1].last,
        }
    }

    fn insert(&mut self, item: T, is_before: &impl Fn(T) -> bool) {
        match self {
            Self::Leaf(items) => {
                if items.len() == items.capacity() {
                    items.reserve_exact(LEAF_STEP);
                }
                items.insert(items.partition_point(|&other| is_before(other)), item);
            }
            Self::Branch(children) => {
                let place = place_among(children, is_before);
                let child = &mut children[place];
                child.node.insert(item, is_before);
                match child.node.split_if_overfull() {
                    Some(upper) => {
                        *child = Child::new(std::mem::take(&mut child.node));
                        children.insert(place + 1, Child::new(upper));
                    }
                    None => {
                        child.len += 1;
                        child.last = child.node.last();
                    }
                }
            }
        }
    }

    fn remove(&mut self, item: T, is_before: &impl Fn(T) -> bool) -> bool {
        match self {
            Self::Leaf(items) => {
                let place = items.partition_point(|&other| is_before(other));
                if items.get(place) != Some(&item) {
                    return false;
                }
                items.remove(place);
                if items.capacity() >= items.len() + 2 * LEAF_STEP {
                    items.shrink_to(items.len() + LEAF_STEP / 2);
                }
            }
            Self::Branch(children) => {
                let place = place_among(children, is_before);
                let child = &mut children[place];
                if !child.node.remove(item, is_before) {
                    return false;
                }
                child.len -= 1;
                child.last = child.node.last();
                if child.node.is_underfull() {
                    Self::join(children, place.saturating_sub(1));
                }
            }
        }
        true
    }

    fn is_underfull(&self) -> bool {
        match self {
            Self::Leaf(items) => items.len() < LEAF_ITEMS_MAX * 3 / 8,
            Self::Branch(children) => children.len() < BRANCH_CHILDREN_MAX * 3 / 8,
        }
    }

    fn split_if_overfull(&mut self) -> Option<Self> {
        match self {
            Self::Leaf(items) => split_upper_half(items, LEAF_ITEMS_MAX).map(Self::Leaf),
            Self::Branch(children) => split_upper_half(children, BRANCH_CHILDREN_MAX).map(Self::Branch),
        }
    }

    /// Merges the child at `place` with the next one, and splits the result evenly if it is too large.
    fn join(children: &mut Vec<Child<T>>, place: usize) {
        let mut node = std::mem::take(&mut children[place].node);
        match (&mut node, children.remove(place + 1).node) {
            (Self::Leaf(items), Self::Leaf(more)) => {
                items.reserve_exact(more.len());
                items.extend(more);
            }
            (Self::Branch(children), Self::Branch(more)) => children.extend(more),
            _ => unreachable!("all leaves are equally deep"),
        }
        if let Some(upper) = node.split_if_overfull() {
            children.insert(place + 1, Child::new(upper));
        }
        children[place] = Child::new(node);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn assert_holds(tree: &Tree<u32>, expected: &BTreeSet<u32>) {
        let mut items = Vec::new();
        while let run @ [_, ..] = tree.run_at(items.len()) {
            assert_eq!(tree.rank(|item| item < run[0]), items.len());
            items.extend_from_slice(run);
        }
        assert!(items.iter().eq(expected));
        assert_eq!((tree.len(), tree.rank(|_| true)), (expected.len(), expected.len()));
    }

    #[test]
    fn it_holds_what_a_set_does_while_it_grows_three_levels_deep_and_shrinks_to_nothing() {
        for (seed, initial_len) in [(1, 0), (2, 257), (3, 17_000)] {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut tree = Tree::from_sorted((0..initial_len).map(|item| 3 * item));
            let mut expected: BTreeSet<_> = (0..initial_len).map(|item| 3 * item).collect();
            assert_holds(&tree, &expected);
            for item in std::iter::repeat_with(|| rng.u32(..60_000)).take(25_000) {
                let was_there = tree.remove(item, |other| other < item);
                assert_eq!(was_there, expected.remove(&item), "seed {seed}");
                if !was_there {
                    tree.insert(item, |other| other < item);
                    expected.insert(item);
                }
            }
            let mut order: Vec<_> = expected.iter().copied().collect();
            if seed > 1 {
                rng.shuffle(&mut order);
            }
            for item in order {
                if expected.len() % 4000 == 0 {
                    assert_holds(&tree, &expected);
                }
                assert!(tree.remove(item, |other| other < item), "seed {seed}");
                expected.remove(&item);
            }
            assert!(matches!(&tree.root, Node::Leaf(items) if items.is_empty() && items.capacity() < 2 * LEAF_STEP));
        }
    }
}
