//! Which token each slot of the KV cache holds. Slots form a tree, so sequences share what they have in common.

use std::collections::{BTreeMap, HashMap};

pub(super) type Slot = usize;

/// A token, and the slot of the token before it.
pub(super) type Key = (Option<Slot>, u32);

struct Node {
    key: Key,
    holders: usize,
    released_at: u64,
}

pub(super) struct PrefixTree {
    capacity: usize,
    nodes: Vec<Node>,
    slots: HashMap<Key, Slot>,
    /// Slots that no sequence holds, oldest first. They keep their content until they are needed.
    unheld: BTreeMap<u64, Slot>,
    clock: u64,
}

impl PrefixTree {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, nodes: Vec::new(), slots: HashMap::new(), unheld: BTreeMap::new(), clock: 0 }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }

    /// How many more slots can be held.
    pub fn available(&self) -> usize {
        self.capacity - self.nodes.len() + self.unheld.len()
    }

    /// Holds the slot that has this token, if one does.
    pub fn hold(&mut self, key: Key) -> Option<Slot> {
        let slot = *self.slots.get(&key)?;
        let node = &mut self.nodes[slot];
        if node.holders == 0 {
            self.unheld.remove(&node.released_at);
        }
        node.holders += 1;
        Some(slot)
    }

    /// Holds a slot for a token that is about to be computed. `None` if all are held.
    pub fn insert(&mut self, key: Key) -> Option<Slot> {
        let node = Node { key, holders: 1, released_at: 0 };
        let slot = if self.nodes.len() < self.capacity {
            self.nodes.push(node);
            self.nodes.len() - 1
        } else {
            let (_, slot) = self.unheld.pop_first()?;
            self.slots.remove(&std::mem::replace(&mut self.nodes[slot], node).key);
            slot
        };
        self.slots.insert(key, slot);
        Some(slot)
    }

    /// Lets go of a sequence's slots, last first, so that a slot is always reused before its parent is.
    pub fn release(&mut self, path: Vec<Slot>) {
        for slot in path.into_iter().rev() {
            let node = &mut self.nodes[slot];
            node.holders -= 1;
            if node.holders == 0 {
                self.clock += 1;
                node.released_at = self.clock;
                self.unheld.insert(self.clock, slot);
            }
        }
    }
}
