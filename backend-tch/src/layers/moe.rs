//! The mixture-of-experts feed-forward block. A router picks a few experts for each token, and each
//! expert runs once, on all the tokens that picked it.

use anyhow::{Context, Result};
use tch::{Kind, Tensor};

use super::{Linear, LowRank, Mlp};
use crate::placement::to_vec;

pub(crate) struct Moe {
    /// It gives each token a score for each expert.
    pub router: Linear,
    /// How many experts a token goes through.
    pub active: i64,
    /// Whether the weights of a token's experts are scaled to add up to 1.
    pub normalizes_weights: bool,
    pub experts: Experts,
    pub shared: Option<SharedExpert>,
}

pub(crate) enum Experts {
    /// They are split anew in each pass. Views that were made ahead of all layers would make
    /// autograd hold a second copy of their gradients until the last layer is done.
    Stacked(Box<StackedExperts>),
    /// They are laid out for sampling.
    Frozen(Vec<Mlp>),
}

pub(crate) struct StackedExperts {
    /// Each expert's outputs are those of its gate, and then those of its up projection.
    pub gate_and_up: StackedLinear,
    pub down: StackedLinear,
}

/// One linear layer of every expert.
pub(crate) struct StackedLinear {
    /// `[experts, outputs, inputs]`
    pub weight: Tensor,
    /// It is in PEFT's layout, which [`LowRank::by_expert`] reads.
    pub lora: Option<LowRank>,
}

/// An expert that every token goes through.
pub(crate) struct SharedExpert {
    pub mlp: Mlp,
    /// It has one output, whose sigmoid is the expert's weight.
    pub gate: Linear,
}

struct Routing {
    /// The experts of the first token, then those of the second, and so on.
    experts: Vec<i64>,
    /// `[tokens, active]`
    weights: Tensor,
}

impl Moe {
    /// Maps `[tokens, hidden]` to the same shape.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let routing = self.route(input)?;
        // `[tokens, active, hidden]`
        let outputs = match &self.experts {
            Experts::Stacked(stacked) => self.dispatch(&stacked.split()?, input, &routing)?,
            Experts::Frozen(experts) => self.dispatch(experts, input, &routing)?,
        };
        let weighted = outputs.f_mul(&routing.weights.f_unsqueeze(2)?)?;
        let mixed = weighted.f_sum_dim_intlist(1, false, None)?;

        let Some(shared) = &self.shared else {
            return Ok(mixed);
        };
        let weight = shared.gate.forward(input)?.f_sigmoid()?;
        Ok(mixed.f_addcmul(&weight, &shared.mlp.forward(input)?)?)
    }

    fn route(&self, input: &Tensor) -> Result<Routing> {
        let probabilities = self.router.forward(input)?.f_softmax(1, Kind::Float)?;
        let (mut weights, experts) = probabilities.f_topk(self.active, 1, true, true)?;
        if self.normalizes_weights {
            weights = weights.f_div(&weights.f_sum_dim_intlist(1, true, None)?)?;
        }
        Ok(Routing {
            experts: to_vec(&experts)?,
            weights: weights.f_to_kind(input.f_kind()?)?,
        })
    }

    /// Returns the output of each of each token's experts, `[tokens, active, hidden]`.
    fn dispatch(&self, experts: &[Mlp], input: &Tensor, routing: &Routing) -> Result<Tensor> {
        // A pick is one expert of one token. Sorting the picks brings an expert's tokens together.
        let mut picks: Vec<usize> = (0..routing.experts.len()).collect();
        picks.sort_by_key(|pick| routing.experts[*pick]);
        let mut tokens = Vec::with_capacity(picks.len());
        let mut places = vec![0; picks.len()];
        for (place, &pick) in picks.iter().enumerate() {
            tokens.push(pick as i64 / self.active);
            places[pick] = place as i64;
        }
        let groups: Vec<&[usize]> = picks
            .chunk_by(|one, next| routing.experts[*one] == routing.experts[*next])
            .collect();
        let sizes: Vec<i64> = groups.iter().map(|group| group.len() as i64).collect();

        let upload = |indices: &[i64]| Tensor::f_from_slice(indices)?.f_to(input.device());
        let inputs = input
            .f_index_select(0, &upload(&tokens)?)?
            .f_split_with_sizes(sizes, 0)?;
        let mut outputs = Vec::new();
        for (group, rows) in groups.iter().zip(&inputs) {
            let expert = experts.get(routing.experts[group[0]] as usize);
            let expert = expert.context("the router picked an expert that does not exist")?;
            outputs.push(expert.forward(rows)?);
        }
        let by_pick = Tensor::f_cat(&outputs, 0)?.f_index_select(0, &upload(&places)?)?;
        Ok(by_pick.f_view([input.size()[0], self.active, -1])?)
    }

    pub fn freeze(&mut self, kind: Kind) -> Result<()> {
        self.router.freeze(kind)?;
        if let Experts::Stacked(stacked) = &self.experts {
            let mut experts = stacked.split()?;
            for expert in &mut experts {
                expert.freeze(kind)?;
            }
            self.experts = Experts::Frozen(experts);
        }
        if let Some(shared) = &mut self.shared {
            shared.mlp.freeze(kind)?;
            shared.gate.freeze(kind)?;
        }
        Ok(())
    }
}

impl StackedExperts {
    /// Makes a view of each expert.
    fn split(&self) -> Result<Vec<Mlp>> {
        let mut gates_and_ups = self.gate_and_up.split(2)?.into_iter();
        let mut experts = Vec::new();
        for down in self.down.split(1)? {
            let gate = gates_and_ups.next().context("an expert has no gate")?;
            let up = gates_and_ups
                .next()
                .context("an expert has no up projection")?;
            experts.push(Mlp { gate, up, down });
        }
        Ok(experts)
    }
}

impl StackedLinear {
    /// Makes `parts` linears of each expert, which divide its outputs among them.
    fn split(&self, parts: i64) -> Result<Vec<Linear>> {
        let (experts, outputs, _) = self.weight.size3()?;
        let by_part = [experts * parts, outputs / parts, -1];
        let mut linears = Vec::new();
        for weight in self.weight.f_view(by_part)?.f_unbind(0)? {
            linears.push(Linear {
                weight,
                bias: None,
                lora: None,
                packed: None,
            });
        }

        if let Some(lora) = &self.lora {
            let lora = lora.by_expert(experts)?;
            let downs = lora.down.f_unbind(0)?;
            let ups = lora.up.f_view(by_part)?.f_unbind(0)?;
            for (index, up) in ups.into_iter().enumerate() {
                linears[index].lora = Some(LowRank {
                    down: downs[index / parts as usize].shallow_clone(),
                    up,
                    scale: lora.scale,
                });
            }
        }
        Ok(linears)
    }
}

impl LowRank {
    /// Reads an adapter of stacked experts. PEFT keeps `down` as `[experts * rank, inputs]` and
    /// `up` as `[outputs, rank * experts]`. They become `[experts, rank, inputs]` and
    /// `[experts, outputs, rank]`.
    pub fn by_expert(&self, experts: i64) -> Result<Self> {
        let up = self.up.f_unflatten(1, [-1, experts])?;
        Ok(Self {
            down: self.down.f_unflatten(0, [experts, -1])?,
            up: up.f_permute([2, 0, 1])?.f_contiguous()?,
            scale: self.scale,
        })
    }
}
