//! Tracks the states that recurrent layers have after some of the tokens in the KV cache. A state
//! is as large as hundreds of tokens' keys and values, so only a few tokens have one.

use std::collections::{BTreeMap, HashMap};

/// An index into the cache of states.
pub(super) type StateId = usize;
/// The slot of the token after which a state holds.
type Slot = usize;

struct Saved {
    id: StateId,
    /// Whether it stays once a sequence has gone on from it.
    is_checkpoint: bool,
    /// The clock's reading at its last use.
    used_at: u64,
}

pub(super) struct SavedStates {
    capacity: usize,
    by_slot: HashMap<Slot, Saved>,
    by_use: BTreeMap<u64, Slot>,
    /// These are used again before any new id, since a CPU has committed their pages.
    freed: Vec<StateId>,
    /// This counts uses.
    clock: u64,
}

impl SavedStates {
    /// The capacity is 0 for a model without recurrent layers.
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            by_slot: HashMap::new(),
            by_use: BTreeMap::new(),
            freed: Vec::new(),
            clock: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The state of an empty sequence, which lies after all others and never changes.
    pub fn empty(&self) -> StateId {
        self.capacity
    }

    pub fn get(&self, slot: Slot) -> Option<StateId> {
        self.by_slot.get(&slot).map(|saved| saved.id)
    }

    pub fn is_checkpoint(&self, slot: Slot) -> bool {
        self.by_slot
            .get(&slot)
            .is_some_and(|saved| saved.is_checkpoint)
    }

    pub fn make_checkpoint(&mut self, slot: Slot) {
        if let Some(saved) = self.by_slot.get_mut(&slot) {
            saved.is_checkpoint = true;
        }
    }

    /// Makes the slot's state, if it has one, the last to be evicted.
    pub fn touch(&mut self, slot: Slot) {
        if let Some(saved) = self.by_slot.get_mut(&slot) {
            self.by_use.remove(&saved.used_at);
            self.clock += 1;
            saved.used_at = self.clock;
            self.by_use.insert(self.clock, slot);
        }
    }

    /// Returns the place for a state that is about to be computed. If there is no room, the state
    /// that has gone unused for longest is evicted.
    pub fn insert(&mut self, slot: Slot) -> StateId {
        if let Some(id) = self.get(slot) {
            self.touch(slot);
            return id;
        }
        if self.by_slot.len() == self.capacity
            && let Some((_, &oldest)) = self.by_use.first_key_value()
        {
            self.forget(oldest);
        }
        let id = self.freed.pop().unwrap_or(self.by_slot.len());
        self.clock += 1;
        let saved = Saved {
            id,
            is_checkpoint: false,
            used_at: self.clock,
        };
        self.by_slot.insert(slot, saved);
        self.by_use.insert(self.clock, slot);
        id
    }

    pub fn forget(&mut self, slot: Slot) {
        if let Some(saved) = self.by_slot.remove(&slot) {
            self.by_use.remove(&saved.used_at);
            self.freed.push(saved.id);
        }
    }
}
