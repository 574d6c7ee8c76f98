//! Hands any other `/v1` request to a worker, and its reply back, without recording either.

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;

use crate::app::App;
use crate::error::ApiError;
use crate::workers::{Affinity, Failover};

/// `path` is what follows `/v1/`.
pub(crate) async fn pass_through(
    app: &App,
    affinity: &Affinity,
    path: &str,
    head: &Parts,
    body: Bytes,
) -> Result<Response, ApiError> {
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let mut failover = Failover::default();
    let (incoming, worker) = loop {
        let worker = failover.next(app, affinity)?;
        let url = format!("{}/{path}{query}", worker.api_url());
        match worker.send(head.method.clone(), &url, head.headers.get(CONTENT_TYPE).cloned(), body.clone()).await {
            Ok(incoming) => break (incoming, worker),
            Err(error) => failover.failed(error),
        }
    };
    let content_type = incoming.content_type.clone();
    let chunks = futures::stream::try_unfold((incoming, worker), |(mut incoming, worker)| async move {
        Ok::<_, ApiError>(incoming.chunk().await?.map(|chunk| (chunk, (incoming, worker))))
    });
    let mut response = Response::new(Body::from_stream(chunks));
    response.headers_mut().extend(content_type.map(|kind| (CONTENT_TYPE, kind)));
    Ok(response)
}
