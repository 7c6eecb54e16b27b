//! Filters for replies that are not written from a collection: forwarded ones, and kept ones.

use std::io;

use bytes::Bytes;
use futures_util::{TryStreamExt, future::OptionFuture, stream};
use http::{Response, header};
use http_body_util::BodyDataStream;

use super::Exchange;
use crate::{
    api::{
        Encoding, Status, Target, Verb, edit,
        response::{self, Body},
        watch::{self, Decoder},
    },
    budget,
    collection::{ClientView, Transform},
    filter::Selector,
    upstream::{self, Reply},
};

/// A small share must not keep kube-proxy from listing.
const LEAST_LIST_LIMIT: usize = 64 << 20;

/// Chooses the request's filters, and waits a limited time for their inputs.
pub async fn select_filters(exchange: &mut Exchange, target: &Target) {
    let agent = exchange.head.headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok()).unwrap_or_default();
    let labels = target.parameter("labelSelector").unwrap_or_default();
    let selector = Selector::new(agent, &target.resource, target.verb, labels);
    exchange.selector = selector.filter(|_| matches!(&*target.subresource, "" | "status"));
    if let Some(selector) = &exchange.selector {
        exchange.proxy.filters.prepare(selector, exchange.cloud.answer_deadline()).await;
        if target.verb == Verb::Watch {
            exchange.head.headers.remove(header::ACCEPT_ENCODING);
        }
    }
}

/// Applies the request's filters to a successful reply.
pub async fn filter(exchange: &Exchange, verb: Verb, response: Response<Body>) -> Result<Response<Body>, Status> {
    let encoding = Encoding::of(response.headers()).filter(|_| response.status().is_success());
    let Some((selector, encoding)) = exchange.selector.as_ref().zip(encoding) else { return Ok(response) };
    let filters = &exchange.proxy.filters;
    if verb == Verb::Watch {
        let (mut head, body) = response.into_parts();
        head.headers.remove(header::CONTENT_LENGTH);
        return Ok(Response::from_parts(head, filter_watch(body, encoding, filters.client_view(selector, None))));
    }
    if filters.chain(selector).is_empty() {
        return Ok(response);
    }
    // A filter needs a list whole, so a caller has one at a time.
    let account = exchange.permit.as_ref().filter(|_| verb == Verb::List).map(|permit| &permit.account);
    let turn = OptionFuture::from(account.map(|account| account.turn_for_whole_reply())).await;
    let limit =
        if account.is_some() { exchange.proxy.cache.budget.share().max(LEAST_LIST_LIMIT) } else { Reply::LIMIT };
    let mut reply = match Reply::read_up_to(limit, None, response, exchange.cloud.pause_limit(), || {}).await {
        Err(upstream::Error::TooLarge) => {
            let advice = "ask for it in pages, or raise --caller-max-bytes";
            return Err(Status::unavailable(format!("a list of over {limit} bytes cannot be filtered; {advice}")));
        }
        reply => reply?,
    };
    let chain = filters.chain(selector);
    let show = |object: &_| chain.show(object);
    let failed = |error| Status::unavailable(format!("the reply cannot be filtered: {error}"));
    if verb != Verb::List {
        // No filter hides an object from a get or a patch.
        reply.body = edit::standalone(encoding, &reply.body, &show).map_err(failed)?.unwrap_or(reply.body);
        return Ok(reply.into_response());
    }
    let whole = budget::guarded(std::mem::take(&mut reply.body), turn);
    let (chunks, version) = edit::list(encoding, &whole, &show).map_err(failed)?;
    filters.note_list(version);
    Ok(reply.into_response().map(|_| response::streamed(stream::iter(chunks.map(|chunk| Ok(chunk?))))))
}

/// The hub does not hold what such a watch has shown, so a change of its filters ends it with a 410.
fn filter_watch(body: Body, encoding: Encoding, client_view: ClientView) -> Body {
    let state = Some((BodyDataStream::new(body), Decoder::new(encoding), client_view));
    response::streamed(stream::try_unfold(state, move |state| async move {
        let Some((mut body, mut decoder, mut client_view)) = state else { return io::Result::Ok(None) };
        let mut frames = Vec::new();
        while frames.is_empty() {
            if client_view.refresh() {
                return Ok(Some((watch::error_frame(encoding, &Status::expired("the filters have changed")), None)));
            }
            let chunk = tokio::select! {
                chunk = body.try_next() => chunk?,
                () = client_view.changed() => continue,
            };
            let Some(chunk) = chunk else { return Ok(None) };
            decoder.push(&chunk);
            while let Some(frame) = decoder.take_frame()? {
                frames.extend(edit::frame(encoding, &frame, &|object| client_view.transform.show(object))?);
            }
        }
        Ok(Some((Bytes::from(frames.concat()), Some((body, decoder, client_view)))))
    }))
}
