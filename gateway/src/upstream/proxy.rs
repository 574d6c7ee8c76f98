//! Answers a call from a worker's own Chat or Completions route. It asks for token data, records
//! it, and keeps it from a client that did not ask for it.

mod check;
mod constraint;
mod echo;
pub(crate) mod llamacpp;
mod message;
mod output;
mod passthrough;
mod reading;
mod relay;
mod request;
mod restream;
mod sampling;
mod token_data;
mod worker_body;

use std::sync::Arc;

use bytes::Bytes;

use self::echo::Echo;
pub(crate) use self::output::{Output, Raw, Typed};
pub(crate) use self::reading::Reading;
use self::reading::Visible;
pub(crate) use self::relay::Relay;
use self::request::Request;
use self::sampling::Sampling;
use self::worker_body::{Attempt, Limit, WorkerBody};
use crate::call::{Call, Record};
use crate::config::{GatewayConfig, WorkerKind};
use crate::error::ApiError;
use crate::reply::Reply;
use crate::wire::CompletionRoute;
use crate::wire::json::Member;
use crate::workers::{Lease, Profile, Workers};

/// The upstream that leaves rendering to the workers.
pub(crate) struct Proxy {
    pub config: Arc<GatewayConfig>,
    pub workers: Arc<Workers>,
}

/// A worker's answer, read far enough that the client's first byte can be made from it.
enum Started<O: Output> {
    Whole {
        reading: Reading,
        visible: Bytes,
    },
    Stream {
        relay: Box<Relay<O>>,
        first: Vec<O::Item>,
    },
}

impl Proxy {
    /// Answers and stores a call whose body has these `members`.
    pub async fn answer<O: Output>(
        &self,
        mut call: Call,
        route: CompletionRoute,
        members: Vec<Member<'_>>,
    ) -> Result<Reply<O::Batch>, ApiError> {
        let settings = call.session.settings();
        let request = match Request::new(route, members, &settings.sampling_params) {
            Ok(request) => request,
            Err(error) => return Err(call.fail(error).await),
        };
        call.record.constraint = constraint::of_request(&request);

        match self.start_on_any_worker::<O>(&mut call, &request).await {
            Err(error) => Err(call.fail(error).await),
            Ok(Started::Stream { relay, first }) => relay.into_reply(call, first).await,
            Ok(Started::Whole { reading, visible }) => {
                reading.finish(&mut call.record);
                let reply = match O::whole(&request, visible.clone(), &call.record) {
                    Ok(reply) => reply,
                    Err(error) => return Err(call.fail(error).await),
                };
                call.record.response = Some(visible);
                call.complete().await?;
                Ok(reply)
            }
        }
    }

    async fn start_on_any_worker<O: Output>(
        &self,
        call: &mut Call,
        request: &Request<'_>,
    ) -> Result<Started<O>, ApiError> {
        let mut failover = self.workers.failover(&call.session.worker);
        loop {
            let worker = failover.next_worker()?;
            match self.start_on(worker, request, &mut call.record).await {
                Ok(started) => return Ok(started),
                Err(error) => failover.failed(error),
            }
        }
    }

    /// Tries one worker, and tries it again without whatever it turns out not to take.
    async fn start_on<O: Output>(
        &self,
        worker: Lease,
        request: &Request<'_>,
        record: &mut Record,
    ) -> Result<Started<O>, ApiError> {
        let mut attempt = Attempt {
            profile: worker.profile().await,
            limit: Limit::AsAsked,
            only_model: None,
        };
        let mut is_without_token_ids = false;
        let mut started = loop {
            let error = match self.ask(&worker, request, &attempt, record).await {
                Ok(started) => break started,
                Err(error) => error,
            };
            if let Some(limit) = attempt.next_limit(request, &error) {
                attempt.limit = limit;
            } else if may_refuse_token_ids(&error, &attempt.profile) {
                Arc::make_mut(&mut attempt.profile).kind = WorkerKind::Openai;
                is_without_token_ids = true;
            } else if attempt.only_model.is_none()
                && let Some(model) = worker.only_model_instead(&error, &record.model).await
            {
                attempt.only_model = Some(model);
            } else {
                return Err(error);
            }
        };
        // An error may only have quoted the request, so it takes this success to blame the field.
        if is_without_token_ids {
            worker.fall_back_to_plain_openai();
        }
        if let Started::Stream { relay, .. } = &mut started {
            relay.lease = Some(worker);
        }
        Ok(started)
    }

    /// Sends one request, and reads the start of its reply into the record.
    async fn ask<O: Output>(
        &self,
        worker: &Lease,
        request: &Request<'_>,
        attempt: &Attempt,
        record: &mut Record,
    ) -> Result<Started<O>, ApiError> {
        let kind = attempt.profile.kind;
        let sampling = Sampling::new(request, &self.config, &attempt.profile);
        let body = WorkerBody::new(request, &self.config, worker, attempt, sampling.added);
        let mut reading = self
            .reading(worker, request, kind, O::IS_TRANSLATED)
            .await?;
        record.choices.clear();
        record.served_model.clear();
        record.model = body.model.unwrap_or_default();
        record.sampling_params = Some(sampling.params);
        record.logprob_kind = Some(worker.logprob_kind(kind));

        let reply = if kind == WorkerKind::Llamacpp && self.config.add_return_token_ids {
            Box::pin(llamacpp::complete(
                worker,
                request.route,
                &body.json,
                request.choices,
            ))
            .await?
        } else {
            let url = worker.api_url() + request.route.path();
            let incoming = worker.post(&url, body.json).await?;
            // Some servers answer in one piece whatever they are asked.
            let is_json = incoming
                .content_type
                .as_ref()
                .is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
            if request.streams_from(kind) && !is_json {
                let mut relay = Box::new(Relay::new(incoming, reading, Arc::clone(worker)));
                let first = relay.read(record).await?;
                return Ok(Started::Stream { relay, first });
            }
            incoming.whole().await?
        };

        let mut visible = Vec::with_capacity(reply.len().min(4096));
        reading.read(&reply, worker, record, &mut visible)?;
        if record.choices.is_empty() {
            let message = format!("worker {}'s reply has no choices", worker.id);
            return Err(ApiError::upstream(message));
        }
        Ok(Started::Whole {
            reading,
            visible: visible.into(),
        })
    }

    /// How this worker's reply to this request is to be read.
    async fn reading(
        &self,
        worker: &Lease,
        request: &Request<'_>,
        kind: WorkerKind,
        is_translated: bool,
    ) -> Result<Reading, ApiError> {
        let config = &self.config;
        let visible = Visible {
            logprobs: request.wants_logprobs,
            usage: request.wants_usage || !request.streams_from(kind),
            token_ids: request.typed("return_token_ids") == Some(true),
            server_fields: !config.strip_vllm_fields,
            is_translated,
        };
        let mut reading = Reading::new(visible, request.choices, kind);
        if let Some(prompts) = request.echoed_prompts() {
            reading.has_prompt_logprobs = true;
            if kind == WorkerKind::Vllm && config.add_return_token_ids {
                reading.echo = Box::pin(Echo::new(worker, prompts, request.choices)).await?;
            }
        }
        if !config.add_return_token_ids {
            reading.not_asked_for = Some("token ids");
        } else if !config.add_logprobs && !request.wants_logprobs {
            reading.not_asked_for = Some("logprobs");
        }
        Ok(reading)
    }
}

/// Whether a server that was only guessed to be vLLM seems to refuse vLLM's field.
fn may_refuse_token_ids(error: &ApiError, profile: &Profile) -> bool {
    let is_guess = profile.kind == WorkerKind::Vllm && !profile.is_kind_known;
    is_guess
        && matches!(error.status.as_u16(), 400 | 422)
        && error.message.contains("return_token_ids")
}
