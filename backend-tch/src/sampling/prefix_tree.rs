//! Tracks which token each slot of the KV cache holds. Slots form a tree, so that sequences share
//! the prefix that they have in common.

use std::collections::{BTreeMap, HashMap};

use super::free_slots::FreeSlots;
use super::saved_states::SavedStates;

/// An index into the KV cache, which has room there for one token.
pub(super) type Slot = usize;

/// A token, and the slot of the token before it. Together they stand for a whole prefix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Edge {
    pub parent: Option<Slot>,
    pub token: u32,
}

#[derive(Default)]
struct Node {
    /// This is `None` while the slot is reserved or unused.
    edge: Option<Edge>,
    /// The number of sequences that hold the slot.
    holders: usize,
    /// The clock's reading when the last holder let go.
    released_at: u64,
}

pub(super) struct PrefixTree {
    capacity: usize,
    /// A sequence that starts a new run of slots leaves up to this many for the run before it to
    /// grow into.
    headroom: usize,
    /// A node for each slot, up to the last that has ever been handed out.
    nodes: Vec<Node>,
    slots: HashMap<Edge, Slot>,
    /// Slots that no sequence holds, by the time of their release. They keep their content until
    /// they are evicted.
    evictable: BTreeMap<u64, Slot>,
    free: FreeSlots,
    /// This counts releases.
    clock: u64,
    /// A state is forgotten when its slot is evicted.
    pub states: SavedStates,
}

impl PrefixTree {
    pub fn new(capacity: usize, headroom: usize, states: usize) -> Self {
        Self {
            capacity,
            headroom,
            nodes: Vec::new(),
            slots: HashMap::new(),
            evictable: BTreeMap::new(),
            free: FreeSlots::new(capacity),
            clock: 0,
            states: SavedStates::new(states),
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.capacity, self.headroom, self.states.capacity());
    }

    /// How many more slots can be held.
    pub fn available(&self) -> usize {
        self.free.count() + self.evictable.len()
    }

    /// Holds the slot that has this token, if one does.
    pub fn hold(&mut self, edge: Edge) -> Option<Slot> {
        let slot = *self.slots.get(&edge)?;
        let node = &mut self.nodes[slot];
        if node.holders == 0 {
            self.evictable.remove(&node.released_at);
        }
        node.holders += 1;
        Some(slot)
    }

    /// Holds a slot for a token that is about to be computed. Returns `None` if all are held.
    pub fn insert(&mut self, edge: Edge) -> Option<Slot> {
        let slot = self.reserve(edge.parent)?;
        Some(self.assign(slot, edge))
    }

    /// Holds a slot for a token that is not known yet, if it can the one after `previous`. Returns
    /// `None` if all are held.
    pub fn reserve(&mut self, previous: Option<Slot>) -> Option<Slot> {
        let slot = match previous {
            Some(previous) if self.free.take(previous + 1) => previous + 1,
            _ => self.start_run()?,
        };
        if self.nodes.len() <= slot {
            self.nodes.resize_with(slot + 1, Node::default);
        }
        self.nodes[slot] = Node {
            holders: 1,
            ..Node::default()
        };
        Some(slot)
    }

    fn start_run(&mut self) -> Option<Slot> {
        if self.free.count() == 0 {
            self.evict_oldest()?;
        }
        // Once only scraps are free, a long run is worth more than the oldest of many idle tokens.
        if self.free.longest().len() < self.headroom / 16 {
            while self.free.longest().len() < self.headroom
                && self.evictable.len() > self.capacity / 4
            {
                self.evict_oldest()?;
            }
        }
        let longest = self.free.longest();
        let is_after_a_run = longest.start > 0;
        let gap = if is_after_a_run {
            self.headroom.min(longest.len() / 2)
        } else {
            0
        };
        self.free
            .take(longest.start + gap)
            .then_some(longest.start + gap)
    }

    fn evict_oldest(&mut self) -> Option<()> {
        let (_, slot) = self.evictable.pop_first()?;
        if let Some(edge) = self.nodes[slot].edge {
            self.slots.remove(&edge);
        }
        self.states.forget(slot);
        self.free.give_back(slot);
        Some(())
    }

    /// Records what a reserved slot holds. If another slot has the same, that one is held and
    /// returned in its place.
    pub fn assign(&mut self, reserved: Slot, edge: Edge) -> Slot {
        if let Some(twin) = self.hold(edge) {
            self.unreserve(reserved);
            return twin;
        }
        self.nodes[reserved].edge = Some(edge);
        self.slots.insert(edge, reserved);
        reserved
    }

    pub fn unreserve(&mut self, reserved: Slot) {
        self.free.give_back(reserved);
    }

    /// Lets go of a sequence's slots, last first, so that a slot is evicted before its parent.
    pub fn release(&mut self, path: Vec<Slot>) {
        for slot in path.into_iter().rev() {
            let node = &mut self.nodes[slot];
            node.holders -= 1;
            if node.holders == 0 {
                self.clock += 1;
                node.released_at = self.clock;
                self.evictable.insert(self.clock, slot);
            }
        }
    }
}
