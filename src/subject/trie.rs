//! Finds every stored filter that matches a subject, in time that follows the subject and the wildcards on its path,
//! not the number of filters.
//!
//! This is a Patricia trie over tokens. A node's label is a run of tokens, wildcards included, and every node either
//! holds a value or has at least two children, so there are fewer than two nodes per filter however deep filters go.
//! Nothing recurses: a subject of a thousand tokens needs no more stack than one of two.

use foldhash::fast::RandomState;
use slab::Slab;
use smallvec::SmallVec;

use super::literals::Literals;
use super::{filters_overlap, first_token, has_no_empty_token, is_wildcard, tokens};
use crate::base::short_bytes;
use crate::base::short_hash::ShortHash;

type NodeId = u32;

/// A map from valid filters to values.
pub struct Trie<V> {
    top: Children,
    nodes: Slab<Node<V>>,
    hasher: RandomState,
}

struct Node<V> {
    label: Label,
    children: Option<Box<Children>>,
    value: Option<V>,
}

struct Label {
    text: SmallVec<[u8; 16]>,
    /// Where its first wildcard is.
    wildcard_at: Option<u32>,
}

/// Nodes by the first token of their label.
#[derive(Default)]
struct Children {
    literal: Literals,
    star: Option<NodeId>,
    arrow: Option<NodeId>,
}

/// The branches that a walk has still to take: at most one per token. Kept between walks so that none allocates.
#[derive(Default)]
pub struct Walk(Vec<(NodeId, usize)>);

impl<V> Default for Trie<V> {
    fn default() -> Self {
        Self { top: Children::default(), nodes: Slab::new(), hasher: RandomState::default() }
    }
}

impl<V> Trie<V> {
    /// Calls `found` with the value of each filter that matches `subject`.
    #[inline]
    pub fn for_each_match<'a>(&'a self, subject: &[u8], walk: &mut Walk, mut found: impl FnMut(&'a V)) {
        let mut next = self.descend(&self.top, subject, 0, walk, &mut found);
        while let Some((id, end)) = next.or_else(|| walk.0.pop()) {
            let node = self.node(id);
            next = None;
            if end == subject.len() {
                node.value.iter().for_each(&mut found);
            } else if let Some(children) = &node.children {
                next = self.descend(children, subject, end + 1, walk, &mut found);
            }
        }
    }

    /// Matches the labels of `children` to the subject from `at`. Returns one child that fits, with where its label
    /// ends, and leaves a second in `walk`.
    #[inline(always)]
    fn descend<'a>(
        &'a self,
        children: &Children,
        subject: &[u8],
        at: usize,
        walk: &mut Walk,
        found: &mut impl FnMut(&'a V),
    ) -> Option<(NodeId, usize)> {
        let rest = &subject[at..];
        let token = first_token(rest);
        if token.is_empty() {
            return None;
        }
        if let Some(arrow) = children.arrow
            && has_no_empty_token(rest)
        {
            self.node(arrow).value.iter().for_each(found);
        }
        let mut next = None;
        if !children.literal.is_empty() {
            let hash = ShortHash::of(token, &self.hasher);
            // The compiler would not inline the closure that `find` takes.
            for &(other, id) in children.literal.part(hash).iter_hash(hash.wide()) {
                if other == hash
                    && let Some(len) = self.node(id).label.matched_len(rest)
                {
                    next = Some((id, at + len));
                    break;
                }
            }
        }
        if let Some(star) = children.star {
            let label = &self.node(star).label;
            if let Some(len) = if label.text.len() == 1 { Some(token.len()) } else { label.matched_len(rest) }
                && let Some(literal) = next.replace((star, at + len))
            {
                walk.0.push(literal);
            }
        }
        next
    }

    /// Calls `found` with the literal token that a filter has after tokens which match `parent`, for each that has one.
    /// Gives up, and returns false, if there are more than `max`.
    pub fn for_each_token_after(
        &self,
        parent: &[u8],
        max: usize,
        walk: &mut Walk,
        found: &mut dyn FnMut(&[u8]),
    ) -> bool {
        let (mut branch, mut count) = (Some((None, 0)), 0);
        while let Some((node, at)) = branch.take().or_else(|| walk.0.pop().map(|(id, at)| (Some(id), at))) {
            let Some(children) = self.children_of(node) else { continue };
            let Some(rest) = parent.get(at..) else {
                count += children.literal.len();
                if count <= max {
                    children.literal.iter().for_each(|&(_, id)| found(first_token(&self.node(id).label.text)));
                }
                continue;
            };
            let literal = self.child(node, rest).filter(|_| !is_wildcard(first_token(rest)));
            'children: for id in literal.into_iter().chain(children.star) {
                let mut at = at;
                for wanted in tokens(&self.node(id).label.text) {
                    match parent.get(at..).map(first_token) {
                        Some(token) if wanted == b"*" || wanted == token => at += token.len() + 1,
                        Some(_) => continue 'children,
                        None => {
                            count += 1;
                            Some(wanted).filter(|it| !is_wildcard(it)).into_iter().for_each(&mut *found);
                            continue 'children;
                        }
                    }
                }
                walk.0.push((id, at));
            }
        }
        count <= max
    }

    /// Whether `accepts` holds for the value of a filter that has some subject in common with `filter`.
    pub fn any_overlap(&self, filter: &[u8], mut accepts: impl FnMut(&V) -> bool) -> bool {
        let mut branches = vec![(None, filter)];
        while let Some((parent, rest)) = branches.pop() {
            let Some(children) = self.children_of(parent) else { continue };
            let takes_any = is_wildcard(first_token(rest));
            let every = takes_any.then(|| children.literal.iter().map(|entry| entry.1));
            let same = if takes_any { None } else { self.child(parent, rest) };
            for id in every.into_iter().flatten().chain(same).chain(children.star).chain(children.arrow) {
                let node = self.node(id);
                if filters_overlap(&node.label.text, rest) && node.value.as_ref().is_some_and(&mut accepts) {
                    return true;
                }
                branches.extend(node.label.rest_of_overlap(rest).map(|left| (Some(id), left)));
            }
        }
        false
    }

    /// Calls `found` with every filter and its value.
    pub fn for_each(&self, mut found: impl FnMut(&[u8], &V)) {
        let (mut filter, mut branches) = (Vec::new(), Vec::from_iter(self.top.ids().map(|id| (id, 0))));
        while let Some((id, parent_len)) = branches.pop() {
            let node = self.node(id);
            filter.truncate(parent_len);
            filter.extend_from_slice(&node.label.text);
            node.value.iter().for_each(|value| found(&filter, value));
            filter.push(b'.');
            branches.extend(node.children.iter().flat_map(|children| children.ids()).map(|id| (id, filter.len())));
        }
    }

    /// The value stored under exactly this filter, which `make` supplies if there is none.
    pub fn get_or_insert_with(&mut self, filter: &[u8], make: impl FnOnce() -> V) -> &mut V {
        let (mut parent, mut rest) = (None, filter);
        let id = loop {
            let Some(id) = self.child(parent, rest) else {
                let id = self.nodes.insert(Node { label: Label::new(rest), children: None, value: None }) as NodeId;
                self.attach(parent, id);
                break id;
            };
            let shared = shared_tokens_len(&self.node(id).label.text, rest);
            if shared < self.node(id).label.text.len() {
                self.split(id, shared);
            }
            if shared == rest.len() {
                break id;
            }
            (parent, rest) = (Some(id), &rest[shared + 1..]);
        };
        self.node_mut(id).value.get_or_insert_with(make)
    }

    /// The value stored under exactly this filter.
    pub fn get(&self, filter: &[u8]) -> Option<&V> {
        self.node(self.find(filter)?.1).value.as_ref()
    }

    /// Lets `change` alter the value under exactly this filter, and removes the value if `change` returns false.
    pub fn update(&mut self, filter: &[u8], change: impl FnOnce(&mut V) -> bool) {
        let Some((parent, id)) = self.find(filter) else { return };
        let node = self.node_mut(id);
        if node.value.as_mut().is_none_or(change) {
            return;
        }
        node.value = None;
        if node.children.is_some() {
            self.absorb_only_child(id);
        } else {
            self.detach(parent, id);
            self.nodes.remove(id as usize);
            parent.into_iter().for_each(|parent| self.absorb_only_child(parent));
        }
    }

    fn find(&self, filter: &[u8]) -> Option<(Option<NodeId>, NodeId)> {
        let (mut parent, mut rest) = (None, filter);
        loop {
            let id = self.child(parent, rest)?;
            match rest.strip_prefix(&*self.node(id).label.text)? {
                [] => return Some((parent, id)),
                [b'.', tail @ ..] => (parent, rest) = (Some(id), tail),
                _ => return None,
            }
        }
    }

    /// Moves what follows the first `len` bytes of a node's label, and all that the node holds, into a new child.
    fn split(&mut self, id: NodeId, len: usize) {
        let node = self.node_mut(id);
        let label = Label::new(&node.label.text[len + 1..]);
        node.label = Label::new(&node.label.text[..len]);
        let lower = Node { label, children: node.children.take(), value: node.value.take() };
        let lower = self.nodes.insert(lower) as NodeId;
        self.attach(Some(id), lower);
    }

    /// Undoes a split that no longer separates anything.
    fn absorb_only_child(&mut self, id: NodeId) {
        let node = self.node(id);
        let (None, Some(children)) = (&node.value, &node.children) else { return };
        if children.len() != 1 {
            return;
        }
        let only = children.ids().next().expect("there is one child");
        let child = self.nodes.remove(only as usize);
        let node = self.node_mut(id);
        node.label = Label::new(&[&node.label.text[..], &child.label.text].join(&b'.'));
        (node.children, node.value) = (child.children, child.value);
    }

    fn attach(&mut self, parent: Option<NodeId>, id: NodeId) {
        let branch = self.branch(&self.node(id).label.text);
        let children = self.children_mut(parent);
        match branch {
            Branch::Star => children.star = Some(id),
            Branch::Arrow => children.arrow = Some(id),
            Branch::Literal(hash) => children.literal.insert(hash, id),
        }
    }

    fn detach(&mut self, parent: Option<NodeId>, id: NodeId) {
        let branch = self.branch(&self.node(id).label.text);
        let children = self.children_mut(parent);
        match branch {
            Branch::Star => children.star = None,
            Branch::Arrow => children.arrow = None,
            Branch::Literal(hash) => children.literal.remove(hash, id),
        }
        if let (0, Some(parent)) = (children.len(), parent) {
            self.node_mut(parent).children = None;
        }
    }

    /// The child whose label starts with the same token as the filter `rest`.
    fn child(&self, parent: Option<NodeId>, rest: &[u8]) -> Option<NodeId> {
        let children = self.children_of(parent)?;
        match first_token(rest) {
            b"*" => children.star,
            b">" => children.arrow,
            token => {
                let is_it = |entry: &(ShortHash, NodeId)| first_token(&self.node(entry.1).label.text) == token;
                let hash = ShortHash::of(token, &self.hasher);
                children.literal.part(hash).find(hash.wide(), is_it).map(|entry| entry.1)
            }
        }
    }

    fn branch(&self, label: &[u8]) -> Branch {
        match first_token(label) {
            b"*" => Branch::Star,
            b">" => Branch::Arrow,
            token => Branch::Literal(ShortHash::of(token, &self.hasher)),
        }
    }

    fn children_of(&self, parent: Option<NodeId>) -> Option<&Children> {
        parent.map_or(Some(&self.top), |parent| self.node(parent).children.as_deref())
    }

    fn children_mut(&mut self, parent: Option<NodeId>) -> &mut Children {
        match parent {
            Some(parent) => self.node_mut(parent).children.get_or_insert_default(),
            None => &mut self.top,
        }
    }

    #[inline]
    fn node(&self, id: NodeId) -> &Node<V> {
        &self.nodes[id as usize]
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node<V> {
        &mut self.nodes[id as usize]
    }
}

enum Branch {
    Literal(ShortHash),
    Star,
    Arrow,
}

impl Children {
    fn len(&self) -> usize {
        self.literal.len() + usize::from(self.star.is_some()) + usize::from(self.arrow.is_some())
    }

    fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.literal.iter().map(|entry| entry.1).chain(self.star).chain(self.arrow)
    }
}

impl Label {
    fn new(text: &[u8]) -> Self {
        let literal_len: usize =
            tokens(text).take_while(|token| !is_wildcard(token)).map(|token| token.len() + 1).sum();
        Self { text: text.into(), wildcard_at: (literal_len < text.len()).then_some(literal_len as u32) }
    }

    /// How many bytes of `rest` this label matches, if it matches up to the end of a token.
    #[inline(always)]
    fn matched_len(&self, rest: &[u8]) -> Option<usize> {
        if let Some(wildcard_at) = self.wildcard_at {
            return self.matched_len_by_token(rest, wildcard_at as usize);
        }
        starts_with_tokens(rest, &self.text).then_some(self.text.len())
    }

    /// The part of `filter` that the labels below this one must overlap, if this one overlaps its start.
    fn rest_of_overlap<'a>(&self, mut filter: &'a [u8]) -> Option<&'a [u8]> {
        for own in tokens(&self.text) {
            match first_token(filter) {
                b">" => break,
                token if token == own || is_wildcard(token) || is_wildcard(own) => {
                    filter = filter.get(token.len() + 1..)?;
                }
                _ => return None,
            }
        }
        Some(filter)
    }

    fn matched_len_by_token(&self, rest: &[u8], mut at: usize) -> Option<usize> {
        let (literal, wild) = self.text.split_at(at);
        rest.get(..at).filter(|start| short_bytes::equal(start, literal))?;
        for wanted in tokens(wild) {
            let rest = rest.get(at..)?;
            at += 1 + match wanted {
                b">" => has_no_empty_token(rest).then_some(rest.len())?,
                b"*" => Some(first_token(rest).len()).filter(|&len| len > 0)?,
                _ => starts_with_tokens(rest, wanted).then_some(wanted.len())?,
            };
        }
        Some(at - 1)
    }
}

#[inline(always)]
fn starts_with_tokens(text: &[u8], prefix: &[u8]) -> bool {
    matches!(text.split_at_checked(prefix.len()), Some((start, [] | [b'.', ..])) if short_bytes::equal(start, prefix))
}

/// The length of the whole tokens that start both, of which there is at least one.
fn shared_tokens_len(one: &[u8], other: &[u8]) -> usize {
    tokens(one).zip(tokens(other)).take_while(|(a, b)| a == b).map(|(token, _)| token.len() + 1).sum::<usize>() - 1
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::subject::{arbitrary, matches_naively};

    fn matches(trie: &Trie<String>, subject: &str) -> Vec<String> {
        let mut found = Vec::new();
        trie.for_each_match(subject.as_bytes(), &mut Walk::default(), |filter| found.push(filter.clone()));
        found.sort();
        found
    }

    fn assert_compressed(trie: &Trie<String>, seed: u64) {
        let mut reachable = trie.top.len();
        for (_, node) in &trie.nodes {
            let children = node.children.as_ref().map_or(0, |children| children.len());
            assert!(node.value.is_some() || children >= 2, "seed {seed}: a node separates nothing");
            reachable += children;
        }
        assert_eq!(reachable, trie.nodes.len(), "seed {seed}: a node leaked");
    }

    #[test]
    fn under_churn_it_agrees_with_the_naive_matcher_and_stays_compressed() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut trie, mut filters) = (Trie::default(), BTreeSet::new());
            for step in 0..400 {
                let mut filter = arbitrary::filter(&mut rng);
                if rng.usize(..400) > step {
                    trie.get_or_insert_with(filter.as_bytes(), || filter.clone());
                    filters.insert(filter);
                } else {
                    filter = filters.iter().nth(rng.usize(..=filters.len())).cloned().unwrap_or(filter);
                    trie.update(filter.as_bytes(), |_| false);
                    filters.remove(&filter);
                }
                assert_compressed(&trie, seed);
                let subject = arbitrary::subject(&mut rng);
                let expected = filters.iter().filter(|filter| matches_naively(filter.as_bytes(), subject.as_bytes()));
                assert_eq!(matches(&trie, &subject), expected.cloned().collect::<Vec<_>>(), "seed {seed}: {subject}");
                let (other, mut met) = (arbitrary::filter(&mut rng), BTreeSet::new());
                trie.any_overlap(other.as_bytes(), |filter| !met.insert(filter.clone()));
                let expected = filters.iter().filter(|filter| filters_overlap(filter.as_bytes(), other.as_bytes()));
                assert_eq!(met, expected.cloned().collect(), "seed {seed}: {other}");
            }
            filters.iter().for_each(|filter| trie.update(filter.as_bytes(), |_| false));
            assert!(trie.nodes.is_empty(), "seed {seed}");
        }
    }

    #[test]
    fn a_very_deep_filter_is_one_node() {
        let (filter, subject) = (["*", "a"].repeat(50_000).join("."), ["x", "a"].repeat(50_000).join("."));
        let mut trie = Trie::default();
        trie.get_or_insert_with(filter.as_bytes(), || "deep".to_string());
        assert_eq!((trie.nodes.len(), matches(&trie, &subject)), (1, vec!["deep".to_string()]));
    }
}
