//! Answers a call from a token-level [`Sampler`]: builds the prompt, samples, and reads the reply.
//!
//! [`Sampler`]: crate::Sampler

mod generation;
mod grammar;
mod policy;
mod prompt;
mod reader;
mod request;
mod steering;

use std::sync::Arc;

use self::generation::Generation;
use self::grammar::Grammar;
pub use self::policy::Policy;
pub(crate) use self::policy::Registrant;
use self::prompt::Prompt;
use self::reader::Reader;
use self::request::Request;
pub(crate) use self::request::RequestBody;
use self::steering::Steering;
use crate::blocking::CpuPool;
use crate::budget::{Budget, Share};
use crate::call::Call;
use crate::error::ApiError;
use crate::reply::TypedReply;
use crate::session::Session;
use crate::store::Store;
use crate::trace::SteeredBy;

/// The sampler and the trace each hold a copy of the prompt for every choice.
const BYTES_PER_PROMPT_ID: usize = 2 * size_of::<u32>();

/// The upstream that renders prompts in the gateway.
pub(crate) struct Generator {
    /// A prompt continues the token ids of an earlier call, which are read from here.
    pub store: Arc<Store>,
    pub cpu: CpuPool,
    pub budget: Budget,
}

/// A request that is ready to be sampled.
struct Prepared {
    request: Request,
    prompt: Prompt,
    steered_by: Option<SteeredBy>,
    grammar: Option<Grammar>,
    reader: Reader,
    /// Room for the choices after the first, which the size of the request does not show.
    share: Share,
}

impl Generator {
    /// Answers and stores a call.
    pub async fn answer(
        &self,
        mut call: Call,
        policy: Arc<Policy>,
        body: RequestBody,
    ) -> Result<TypedReply, ApiError> {
        call.record.model = policy.model.clone();
        let prepared = match self.prepare(&call.session, &policy, body).await {
            Ok(prepared) => prepared,
            Err(error) => return Err(call.fail(error).await),
        };
        let is_streamed = prepared.request.stream;
        let generation = Generation::start(call, policy, prepared);
        if is_streamed {
            generation.stream().await
        } else {
            generation.whole().await
        }
    }

    /// The size in tokens of the prompt that a request would get.
    pub async fn count_tokens(
        &self,
        session: &Arc<Session>,
        policy: &Arc<Policy>,
        body: RequestBody,
    ) -> Result<usize, ApiError> {
        let (_, prompt) = self.render(session, policy, body).await?;
        Ok(prompt.ids.len())
    }

    async fn prepare(
        &self,
        session: &Arc<Session>,
        policy: &Arc<Policy>,
        body: RequestBody,
    ) -> Result<Prepared, ApiError> {
        let (request, prompt) = self.render(session, policy, body).await?;
        policy.check_prompt_length(prompt.ids.len(), "")?;
        let steering = Steering::new(&request, policy);
        let steered_by = steering.way;
        let grammar = steering.grammar(prompt.start);
        let reader = Reader::new(&request, &prompt, &policy.tokenizer)?;
        let further_ids = (request.choices - 1) * prompt.ids.len();
        let share = self.budget.take(further_ids * BYTES_PER_PROMPT_ID)?;
        Ok(Prepared {
            request,
            prompt,
            steered_by,
            grammar,
            reader,
            share,
        })
    }

    async fn render(
        &self,
        session: &Arc<Session>,
        policy: &Arc<Policy>,
        body: RequestBody,
    ) -> Result<(Request, Prompt), ApiError> {
        let store = Arc::clone(&self.store);
        let session = Arc::clone(session);
        let policy = Arc::clone(policy);
        let job = move || {
            let overrides = policy.overrides(&session.settings());
            let mut request = Request::parse(body, &overrides, &policy.tokenizer)?;
            request.default_to(&policy.default_template_variables);
            let prompt = prompt::build(&policy, &request, &store, &session.uid)?;
            Ok((request, prompt))
        };
        self.cpu.run(job).await
    }
}
