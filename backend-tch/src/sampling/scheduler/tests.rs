//! Tests the scheduler against a simulated model. A slot holds a hash of its whole context, from
//! which the next token follows.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_gateway::SampleRequest;

use super::*;

struct Simulation {
    scheduler: Scheduler,
    cache: Vec<u64>,
    /// A state is a hash of all tokens so far. The last is that of no tokens.
    states: Vec<u64>,
    /// With 0, there are no bursts.
    burst_steps: usize,
    /// The cache is taken away at this step.
    interruption: usize,
    computed: usize,
    /// The most breaks between neighbouring slots that a context has had.
    most_breaks: usize,
}

impl Simulation {
    fn new(slots: usize, max_sequences: usize, prefill_tokens: usize, burst_steps: usize) -> Self {
        let tree = PrefixTree::new(slots, slots / 2, 0);
        let scheduler = Scheduler::new(tree, max_sequences, prefill_tokens);
        Self {
            scheduler,
            cache: vec![0; slots],
            states: Vec::new(),
            burst_steps,
            interruption: usize::MAX,
            computed: 0,
            most_breaks: 0,
        }
    }

    /// Simulates a model that also has recurrent layers.
    fn recurrent(slots: usize, states: usize, max_sequences: usize, prefill_tokens: usize) -> Self {
        let tree = PrefixTree::new(slots, slots / 2, states);
        Self {
            scheduler: Scheduler::new(tree, max_sequences, prefill_tokens),
            states: vec![0; states + 1],
            ..Self::new(slots, max_sequences, prefill_tokens, 0)
        }
    }

    /// Checks that each chunk starts from the state of the tokens before it, and saves its last.
    fn carry_states(&mut self, plan: &Plan) {
        let mut saved = Vec::new();
        for (chunk, states) in plan.chunks.iter().zip(&plan.states) {
            // A slot's hash covers all tokens up to it, so it serves as their state.
            let expected = chunk.slot_before().map_or(0, |slot| self.cache[slot]);
            assert_eq!(self.states[states.source], expected);
            saved.push((states.target, self.cache[*chunk.context.last().unwrap()]));
        }
        for (target, state) in saved {
            self.states[target] = state;
        }
    }

    /// Computes the last token of `context`.
    fn compute(&mut self, token: u32, context: &[Slot]) {
        let (own, earlier) = context.split_last().unwrap();
        let seen = earlier
            .iter()
            .fold(7u64, |hash, slot| hash.wrapping_mul(31) ^ self.cache[*slot]);
        self.cache[*own] = (seen ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        self.computed += 1;
        let breaks = context.windows(2).filter(|pair| pair[0] + 1 != pair[1]);
        self.most_breaks = self.most_breaks.max(breaks.count());
    }

    fn next_token(&self, slot: Slot) -> DrawnToken {
        DrawnToken {
            id: (self.cache[slot] >> 61) as u32,
            logprob: 0.0,
        }
    }

    fn begin_burst(&mut self) -> Option<Vec<Lane>> {
        if self.burst_steps == 0 {
            return None;
        }
        self.scheduler.begin_burst(self.burst_steps, |_| true)
    }

    fn burst(&mut self, lanes: Vec<Lane>) {
        let drawn = lanes.iter().map(|lane| self.decode(lane)).collect();
        self.scheduler.end_burst(lanes, drawn, None);
    }

    fn decode(&mut self, lane: &Lane) -> Vec<DrawnToken> {
        let mut input = lane.token;
        let mut drawn = Vec::new();
        for position in lane.slots.len() - lane.uniforms.len()..lane.slots.len() {
            self.compute(input, &lane.slots[..=position]);
            let token = self.next_token(lane.slots[position]);
            input = token.id;
            drawn.push(token);
        }
        drawn
    }

    fn step(&mut self) {
        let plan = self.scheduler.schedule();
        assert!(!plan.chunks.is_empty(), "the scheduler is stuck");
        for Chunk { tokens, context } in &plan.chunks {
            let start = context.len() - tokens.len();
            for (offset, token) in tokens.iter().enumerate() {
                self.compute(*token, &context[..=start + offset]);
            }
        }
        self.carry_states(&plan);
        let mut drawn = Vec::new();
        for ready in &plan.ready {
            let Chunk { tokens, context } = &plan.chunks[ready.last_token.chunk];
            let slot = context[context.len() - tokens.len() + ready.last_token.offset];
            drawn.push((ready.sequence, self.next_token(slot)));
        }
        self.scheduler.deliver(drawn, None);
    }

    /// Samples a reply of up to 6 tokens to each prompt.
    fn replies(&mut self, prompts: &[Vec<u32>], stop_tokens: &[u32]) -> Vec<Vec<u32>> {
        let mut receivers = Vec::new();
        for prompt in prompts {
            let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
            let mut request = SampleRequest::new(prompt.clone(), 6);
            request.stop_tokens = stop_tokens.into();
            self.scheduler
                .add(ActiveSequence::new(request, None, sender));
            receivers.push(receiver);
        }

        for step in 0.. {
            if step == self.interruption {
                self.scheduler.preempt_all();
                self.cache.fill(0);
                self.states.fill(0);
            }
            match self.begin_burst() {
                Some(lanes) => self.burst(lanes),
                None if self.scheduler.is_idle() => break,
                None => self.step(),
            }
        }
        assert_eq!(
            self.scheduler.tree.available(),
            self.cache.len(),
            "slots have leaked"
        );

        let mut replies = Vec::new();
        for mut receiver in receivers {
            let mut reply = Vec::new();
            while let Ok(token) = receiver.try_recv() {
                reply.push(token.unwrap().id);
            }
            replies.push(reply);
        }
        replies
    }
}

#[test]
fn a_shared_prompt_is_computed_once() {
    let mut simulation = Simulation::new(4096, 256, 4096, 0);
    assert!(
        simulation
            .replies(&vec![Vec::from_iter(0..20); 8], &[])
            .iter()
            .all(|reply| reply.len() == 6)
    );
    assert_eq!(simulation.computed, 20 + 5);
}

#[test]
fn over_eight_turns_each_token_is_computed_once_also_in_bursts() {
    for burst_steps in [0, 5] {
        let mut simulation = Simulation::new(256, 8, 4, burst_steps);
        let mut conversation = Vec::new();
        for _ in 0..8 {
            conversation.extend(0..10);
            conversation.extend(
                simulation
                    .replies(std::slice::from_ref(&conversation), &[])
                    .concat(),
            );
        }
        assert_eq!(simulation.computed, conversation.len() - 1);
    }
}

#[test]
fn twins_in_a_burst_end_up_on_one_path_that_the_next_turn_finds() {
    let mut simulation = Simulation::new(256, 8, 64, 3);
    let reply = simulation.replies(&vec![vec![1, 2, 3]; 4], &[]).remove(3);
    simulation.computed = 0;
    simulation.replies(&[[&[1, 2, 3], &reply[..], &[9]].concat()], &[]);
    assert_eq!(simulation.computed, 2 + 5);
}

#[test]
fn a_small_cache_bursts_and_losing_the_cache_change_no_reply() {
    for seed in 0..400 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut prompt = || {
            (0..random.random_range(1..14))
                .map(|_| random.random_range(0..2))
                .collect()
        };
        let prompts: Vec<Vec<u32>> = (0..12).map(|_| prompt()).collect();
        let slots = random.random_range(19..70);
        let sequences = random.random_range(1..13);
        let prefill = random.random_range(1..20);
        let burst = random.random_range(0..5);
        let interruption = random.random_range(0..30);
        let mut cramped = Simulation {
            interruption,
            ..Simulation::new(slots, sequences, prefill, burst)
        };
        assert_eq!(
            cramped.replies(&prompts, &[0]),
            Simulation::new(4096, 256, 4096, 0).replies(&prompts, &[0]),
            "seed {seed}"
        );
    }
}

#[test]
fn with_headroom_sessions_that_grow_side_by_side_keep_their_slots_together() {
    let mut simulation = Simulation::new(2048, 8, 64, 4);
    // The cache is filled several times over, so most runs start where others were evicted.
    for batch in 0..20 {
        let mut sessions = Vec::from_iter((0..8).map(|session| vec![100 + 8 * batch + session]));
        for _ in 0..4 {
            let replies = simulation.replies(&sessions, &[]);
            for (session, reply) in sessions.iter_mut().zip(replies) {
                session.extend(reply.into_iter().chain(0..6));
            }
        }
    }
    assert!(simulation.most_breaks <= 2, "{}", simulation.most_breaks);
}

#[test]
fn with_states_a_group_shares_its_prompt_and_a_latecomer_computes_only_the_end_of_it() {
    let mut simulation = Simulation::recurrent(4096, 16, 8, 64);
    let prompt = Vec::from_iter(0..200);
    simulation.replies(&vec![prompt.clone(); 8], &[]);
    assert_eq!(simulation.computed, 200 + 5);
    simulation.computed = 0;
    simulation.replies(&[prompt], &[]);
    assert_eq!(simulation.computed, 8 + 5);
}

#[test]
fn with_states_each_token_of_eight_sessions_is_computed_once() {
    let mut simulation = Simulation::recurrent(4096, 16, 8, 64);
    let mut sessions = Vec::from_iter((0..8).map(|session| vec![100 + session]));
    for _ in 0..8 {
        for session in &mut sessions {
            session.extend(0..40);
        }
        let replies = simulation.replies(&sessions, &[]);
        for (session, reply) in sessions.iter_mut().zip(replies) {
            session.extend(reply);
        }
    }
    assert_eq!(simulation.computed, 8 * (sessions[0].len() - 1));
}

#[test]
fn with_states_a_template_that_drops_the_thinking_costs_a_few_tokens_a_turn() {
    const THINK: [u32; 2] = [50, 51];
    let mut simulation = Simulation::recurrent(4096, 4, 2, 64);
    let mut history = Vec::new();
    for _ in 0..8 {
        history.extend(0..100);
        simulation.replies(&[[&history[..], &THINK].concat()], &[]);
    }
    assert_eq!(simulation.computed, 8 * (100 + 2 + 5) + 7 * 6);
}

#[test]
fn with_states_an_opening_that_many_prompts_share_is_computed_twice() {
    let mut simulation = Simulation::recurrent(4096, 32, 16, 4096);
    let prompts = Vec::from_iter((0..16).map(|task| (0..500).chain([task; 30]).collect()));
    simulation.replies(&prompts, &[]);
    assert_eq!(simulation.computed, 2 * 500 + 16 * (30 + 5));
}

#[test]
fn few_states_a_small_cache_and_losing_the_cache_change_no_reply() {
    for seed in 0..300 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let sequences = random.random_range(1..8);
        let mut cramped = Simulation {
            interruption: random.random_range(0..60),
            ..Simulation::recurrent(
                random.random_range(110..400),
                sequences + random.random_range(0..6),
                sequences,
                random.random_range(1..90),
            )
        };
        // Each prompt goes on from a part of an earlier conversation.
        let mut conversations: Vec<Vec<u32>> = vec![Vec::new()];
        for _ in 0..3 {
            let mut prompts = Vec::new();
            for _ in 0..8 {
                let mut prompt = conversations[random.random_range(0..conversations.len())].clone();
                prompt.truncate(random.random_range(0..64));
                let added = random.random_range(usize::from(prompt.is_empty())..40);
                prompt.extend(vec![random.random_range(0..2); added]);
                prompts.push(prompt);
            }
            let replies = cramped.replies(&prompts, &[0]);
            let expected = Simulation::new(4096, 256, 4096, 0).replies(&prompts, &[0]);
            assert_eq!(replies, expected, "seed {seed}");
            for (prompt, reply) in prompts.into_iter().zip(replies) {
                conversations.push([prompt, reply].concat());
            }
        }
    }
}
