# Written by `python -m tests.docs.surface`. Nothing here may be removed or renamed.
python:
  longreach: [LongreachError, Model, ModelSpec, Sampling, State, architecture, compare, load,
    ops, perplexity, preset]
  longreach.Model: [spec, tokenizer=None]
  longreach.architecture: [source, size=None, '**settings']
  longreach.compare: [plan, out, '*', jobs=1, note=None]
  longreach.load: [source, device='cpu', dtype=None, '*', quantize=None, revision=None, tokenizer=None,
    config=None, ntk_factor=None, allow_pickle=False]
  longreach.perplexity: [model, texts, context=1024, '*', max_tokens=None, batch_size=8, seed=0]
  longreach.preset: [name, size=None, '**settings']
  longreach.ops: [gated_delta_rule, selective_scan, ssd]
  longreach.ops.gated_delta_rule: [q, k, v, g, beta, '*', initial_state=None, cu_seqlens=None]
  longreach.ops.selective_scan: [u, dt, A, B, C, D=None, '*', dt_softplus=False, initial_state=None,
    cu_seqlens=None]
  longreach.ops.ssd: [x, dt, A, B, C, D=None, '*', dt_softplus=False, initial_state=None, cu_seqlens=None]
  longreach.extend: [Context, FeedForwardSpec, Layer, LinearRecurrence, MixerSpec, Page, Recurrence,
    RecurrentSpec, Sequences, ShortConvolution, Site, Slot, implements, precise, split, upcast]
  longreach.extend.ShortConvolution: [channels, size=4, '*', bias=True, activation='silu', slot='conv']
  longreach.extend.implements: [spec]
  longreach.extend.precise: [tensor]
  longreach.extend.split: [x, sizes]
  longreach.extend.upcast: [tensor]
  longreach.hf: [LongreachConfig, LongreachForCausalLM]
  longreach.hf.LongreachConfig: [spec, format_version=1, '**kwargs']
  longreach.testing: [check_contract]
  longreach.testing.check_contract: [spec, device='cpu']
  longreach.spec: [default_learning_rate, preset_names]
  longreach.spec.default_learning_rate: [spec, tokens_per_batch]
  longreach.spec.preset_names: []
  longreach.train: [Diverged, Observer, Result, TrainConfig, load_config, train]
  longreach.train.load_config: [path=None, overrides=None]
  longreach.train.train: [config, out, '*', resume=False, origin=None, observer=None, model=None]
  longreach.evals.harness: [HarnessModel]
  longreach.evals.harness.HarnessModel: [pretrained, '*', source=None, batch_size=16, max_length=None,
    truncation='left', samples=32, seed=0, device='auto', dtype='auto', quantize=None, max_batch_size=None,
    revision=None, tokenizer=None, add_bos_token=None, prefix_token_id=None, chat_template_args=None,
    trust_remote_code=False, '**others']
  Model: [tokenizer, stated_context, spec, device, dtype, quantization, new_state, load_state,
    forward, hidden_states, loss, generate, complete, events, release_engine, sampling, engine,
    likelihoods, parameter_groups, save]
  Model.new_state: [batch_size=1]
  Model.load_state: [path]
  Model.forward: [ids, state=None, keep=None, '*', mask=None, cu_seqlens=None, last=None]
  Model.hidden_states: [ids, '*', mask=None, cu_seqlens=None]
  Model.loss: [ids, labels=None, '*', mask=None, cu_seqlens=None, seed=None]
  Model.generate: [prompt, '*', stream=False, state=None, draft=None, '**settings']
  Model.complete: [prompts, sampling, '**options']
  Model.events: [prompts, sampling, '*', state=None, draft=None, watch=False, '**options']
  Model.release_engine: []
  Model.sampling: ['**settings']
  Model.engine: [draft=None, '**options']
  Model.likelihoods: [pairs, '*', batch_size=16, samples=32, seed=0]
  Model.parameter_groups: [learning_rate, weight_decay]
  Model.save: [folder]
  ModelSpec: [parse, replace, depth, mask_token_id, parameter_count, flops_per_token, state_bytes]
  ModelSpec.parse: [data]
  ModelSpec.replace: ['**changes']
  ModelSpec.parameter_count: []
  ModelSpec.flops_per_token: [context]
  ModelSpec.state_bytes: [context, itemsize=2]
  Sampling: [parse, replace]
  Sampling.parse: [data]
  Sampling.replace: ['**changes']
  State: [batch_size, lengths, nbytes, layers, fork, select, save]
  State.layers: [row=0]
  State.fork: []
  State.select: [rows]
  State.save: [path]
  Engine: [submit, step, drain, cancel, busy, max_context, warm_up, statistics]
  Engine.submit: [prompt, sampling=None, '*', state=None, boundaries=(), watch=False]
  Engine.step: []
  Engine.drain: []
  Engine.cancel: [request]
  Engine.warm_up: []
  Engine.statistics: []
  Completion: [text, token_ids, finish, logprobs, prompt_logprobs, cached_tokens]
  Event: [request, token_ids, text, logprobs, prompt_logprobs, finish, error, cached_tokens,
    block]
  Logprob: [token_id, value, top]
  Statistics: [passes, prefilled_tokens, generated_tokens, prefix_hits, cached_tokens, drafted_tokens,
    accepted_tokens, preemptions, waiting, running, slots, slots_used, pages, pages_used, pages_cached,
    snapshots, snapshots_on_host, graphs]
  Comparison: [table, conclusions, warnings, as_json]
  Comparison.as_json: []
  Perplexity: [bits_per_byte, perplexity, loss, tokens, as_json]
  Perplexity.as_json: []
  Estimate: [mean, stderr, interval]
  Likelihood: [log_probs, likeliest, log_prob, greedy]
  Tokenizer: [encode, encode_batch, encode_prompt, encode_chat, decode, eos_id, stop_ids, chat_stops,
    defaults, fingerprint]
  Tokenizer.encode: [text, '*', special=False]
  Tokenizer.encode_batch: [texts, '*', special=False]
  Tokenizer.encode_prompt: [text]
  Tokenizer.encode_chat: [messages, reply=True, '*', special=False, '**variables']
  Tokenizer.decode: [ids]
  Observer: [note, preparing, started, stepped]
  Observer.note: [text]
  Observer.preparing: [tokens]
  Observer.started: [config, step]
  Observer.stepped: [metrics]
  MixerSpec: [check, parameter_count, flops_per_token, storage, describe]
  MixerSpec.check: [site]
  MixerSpec.parameter_count: [site]
  MixerSpec.flops_per_token: [site, context]
  MixerSpec.storage: [site]
  MixerSpec.describe: []
  FeedForwardSpec: [check, parameter_count, flops_per_token, describe]
  FeedForwardSpec.check: [site]
  FeedForwardSpec.parameter_count: [site]
  FeedForwardSpec.flops_per_token: [site, context]
  FeedForwardSpec.describe: []
  RecurrentSpec: [bidirectional, directions]
  Layer: [forward, roles]
  Layer.forward: [x, context]
  Context: [recur, reverse, attend, positions, wanted, reports]
  Context.recur: [recurrence, slot, '*inputs']
  Context.reverse: [mix, '*inputs']
  Context.attend: [q, k, v, scale=None, sinks=0]
  Context.wanted: [x]
  Recurrence: [scan, outputs, block_states]
  Recurrence.scan: [inputs, state, sequences]
  Recurrence.outputs: [inputs, state, sequences]
  Recurrence.block_states: [inputs, sequences, blocks]
  LinearRecurrence: [block_decays]
  LinearRecurrence.block_decays: [inputs, size]
  Sequences: [bounds, cu_seqlens, longest, count, locate, spans]
  Sequences.locate: [tokens]
  Sequences.spans: []
  Site: [width, index, block_size, norm_eps]
  Slot: [shape, dtype]
  Page: [shape, dtype]
commands:
  longreach: [--version, --plugin, $LONGREACH_PLUGIN]
  longreach convert: [--out, MODEL, --to, --objective, --data, --steps, --config, --seed, --resume,
    --checkpoint-every, --device, --set, --json]
  longreach train: ['[CONFIG.yaml]', --arch, --size, --depth, --objective, --data, --tokenizer,
    --steps, --seed, --out, --resume, --from, --init, --teacher, --checkpoint-every, --device,
    --set, --sample, --no-sample, --json]
  longreach prepare: [DATA, --out, --tokenizer, --field, --encoding, --exclude, --special-tokens,
    --no-special-tokens, --loss-on, --max-tokens, --show, --workers, --json]
  longreach generate: [MODEL, --prompt, -p, --prompt-file, --max-tokens, --temperature, --top-k,
    --top-p, --min-p, --presence-penalty, --frequency-penalty, --repetition-penalty, --min-tokens,
    --json-schema, --grammar, --seed, --stop, --ignore-eos, --logprobs, --steps, --unmasking,
    --threshold, --draft, --draft-tokens, --chat, --system, --ntk-factor, --device, --dtype,
    --quantize, --json]
  longreach serve: [MODEL, --host, --port, --name, --api-key, $LONGREACH_API_KEY, --max-batch,
    --max-context, --cache-gb, --max-queue, --max-choices, --max-body-bytes, --reply-tokens,
    --client-timeout, --drain-timeout, --draft, --prefix-reuse, --no-prefix-reuse, --separate-reasoning,
    --cors-origin, --device, --dtype, --quantize]
  longreach eval: [MODEL, --task, --data, --field, --encoding, --context, --max-tokens, --lengths,
    --depths, --samples, --judge, --teacher, --tasks, --shots, --truncation, --chat, --set,
    --plot, --ntk-factor, --batch-size, --seed, --device, --dtype, --quantize, --json]
  longreach compare: [--out, '[PLAN.yaml | RUN...]', --arch, --vary, --size, --match, --seeds,
    --steps, --data, --task, --tokenizer, --objective, --learning-rates, --widen, --set, --jobs,
    --resume, --device, --json]
  longreach examples: [TASK, --out, --lengths, --samples, --data, --field, --encoding, --tokenizer,
    --set, --seed]
  longreach inspect: [ARCH|MODEL, --size, --depth, --objective, --set, --context, --dtype, --quantize,
    --json]
  longreach export: [MODEL, --out, --format, --dtype, --quantize, --tokenizer, --allow-pickle,
    --json]
  longreach doctor: [--device, --dtype, --quantize, --json]
  longreach bench experts: [--experts, --active, --width, --tokens, --plot, --device, --dtype,
    --quantize, --json]
  longreach bench kernels: [--only, --peer, --device, --dtype, --quantize, --json]
  longreach bench train: [--arch, --size, --vocab-size, --form, --batch, --length, --steps,
    --compile, --graphs, --recompute, --optimizer, --lora, --peer, --device, --json]
  longreach bench cpu: [--threads, --peer, --json]
  longreach bench decode: [MODEL..., --size, --vocab-size, --objective, --block-size, --context,
    --batch, --steps, --steps-per-block, --prefill, --no-prefill, --peer, --out, --device, --dtype,
    --quantize, --json]
  longreach bench generate: [MODEL, --batch, --max-tokens, --draft, --device, --dtype, --quantize,
    --json]
  longreach bench serve: ['[MODEL]', --url, --api-key, $LONGREACH_API_KEY, --size, --tokenizer,
    --requests, --concurrency, --prompt-tokens, --max-tokens, --schema-share, --timeout, --device,
    --dtype, --quantize, --json]
  longreach bench coordinates: [--arch, --width, --depth, --doublings, --tied, --untied, --steps,
    --learning-rate, --seeds, --plot, --device, --json]
keys:
  architecture: [version=1, name=custom, vocab_size, width, blocks.mixer.kind, blocks.ffn.kind,
    norm=rms, norm_eps=1e-05, tie_embeddings=True, learned_residual=False, embedding_multiplier=1.0,
    residual_multiplier=1.0, logit_multiplier=1.0, objective=ar, block_size=1, mask_id, parameterization.kind=sp,
    parameterization.base_width=256, parameterization.base_depth=8, parameterization.base_learning_rate,
    parameterization.deviation, parameterization.untied_deviation]
  run config: [arch, size, depth, objective, model, init, tokenizer, seed=0, steps, data.field,
    data.encoding, data.exclude, data.special_tokens, data.loss_on, data.path=python-docs, data.weights,
    data.validation, data.held_out=0.05, data.max_tokens, batch.rows, batch.length, batch.micro_rows,
    optimizer.kind=adamw, optimizer.learning_rate, optimizer.betas, optimizer.eps=1e-08, optimizer.weight_decay=0.1,
    optimizer.clip=1.0, optimizer.momentum=0.95, optimizer.rate_scales, schedule.warmup, schedule.decay=1.0,
    schedule.shape=linear, schedule.floor=0.0, diffusion.form=all-blocks, diffusion.mask_rates,
    validation.every, validation.tokens, validation.final_tokens, checkpoint.every, checkpoint.minutes=15.0,
    checkpoint.keep=2, system.device=auto, system.precision, system.compile, system.graphs,
    system.recompute, system.parallel=ddp, system.deterministic=False, system.timeout_minutes=15.0,
    tensorboard=False, wandb=False, lora.rank, lora.alpha=32.0, lora.targets, lora.also_train,
    teacher.model, teacher.match=logits, teacher.share=1.0]
  conversion config: [objective, model, seed=0, steps, data.field, data.encoding, data.exclude,
    data.special_tokens, data.path=python-docs, data.weights, data.validation, data.held_out=0.05,
    data.max_tokens, batch.rows, batch.length, batch.micro_rows, optimizer.kind=adamw, optimizer.learning_rate,
    optimizer.betas, optimizer.eps=1e-08, optimizer.weight_decay=0.1, optimizer.clip=1.0, optimizer.momentum=0.95,
    optimizer.rate_scales, schedule.warmup, schedule.decay=1.0, schedule.shape=linear, schedule.floor=0.0,
    diffusion.mask_rates, checkpoint.every, checkpoint.minutes=15.0, checkpoint.keep=2, system.device=auto,
    system.precision, system.compile, system.graphs, system.recompute, system.parallel=ddp,
    system.deterministic=False, system.timeout_minutes=15.0, tensorboard=False, wandb=False,
    teacher.model, teacher.share=1.0, to, align.share=0.15, align.learning_rate, text.tokens,
    text.temperature=0.8, text.share, text.recall=0.375, report.tokens, report.passkey_lengths,
    report.passkeys, report.context]
  conversion to hybrid: [block_size=4, attention=0.25, recurrence=rotary-ssd, window, sinks=4]
  conversion to sambay: [block_size=4, attention=0.5, recurrence=rotary-ssd, window=512, sinks=4,
    caches, readers=0.5]
  conversion to doge: [block_size=4, keep_window=256, recent=0.75, sinks=4]
  run result: [steps, parameters, tokens, seconds, tokens_per_second, loss, held_out.loss, held_out.loss_error,
    held_out.perplexity, held_out.bits_per_byte, held_out.bits_per_byte_error, held_out.upper_bound,
    held_out.tokens, held_out.bytes, held_out.available_tokens, data_fingerprint, held_out_by_source.loss,
    held_out_by_source.loss_error, held_out_by_source.perplexity, held_out_by_source.bits_per_byte,
    held_out_by_source.bits_per_byte_error, held_out_by_source.upper_bound, held_out_by_source.tokens,
    held_out_by_source.bytes, held_out_by_source.available_tokens]
  comparison plan: [format=longreach-plan, version=2, title=Comparison, train, arms, sizes,
    tokens_per_parameter, match=parameters, seeds=3, learning_rates, widen=4, search_seeds=1,
    task.name, task.settings, task.haystack, task.shortest, task.curriculum, task.lengths, task.depths,
    task.samples=100]
  sampling: [max_tokens=128, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed, stop, stop_token_ids,
    ignore_eos=False, logprobs, prompt_logprobs, steps, unmasking=confidence, threshold=0.9,
    logit_bias, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0, min_tokens=0,
    json_schema, grammar, cache_salt]
  engine options: [max_batch=32, max_context, memory, chunk_tokens, snapshots, host_memory,
    draft_tokens=4, graphs=True]
  completion request: [model, n=1, max_tokens, max_completion_tokens, temperature, top_p, presence_penalty,
    frequency_penalty, logit_bias, seed, stop, response_format, stream=False, stream_options,
    top_k, min_p, repetition_penalty, min_tokens, stop_token_ids, ignore_eos, cache_salt, cache_prompt=True,
    steps, unmasking, threshold, prompt, echo=False, logprobs]
  chat request: [model, messages, tools, tool_choice=auto, reasoning_effort, chat_template_kwargs,
    add_generation_prompt, continue_final_message, n=1, max_tokens, max_completion_tokens, temperature,
    top_p, presence_penalty, frequency_penalty, logit_bias, seed, stop, response_format, stream=False,
    stream_options, top_k, min_p, repetition_penalty, min_tokens, stop_token_ids, ignore_eos,
    cache_salt, cache_prompt=True, steps, unmasking, threshold, parallel_tool_calls=True, logprobs=False,
    top_logprobs, separate_reasoning]
  tokenize request: [model, messages, tools, tool_choice=auto, reasoning_effort, chat_template_kwargs,
    add_generation_prompt, continue_final_message, prompt, add_special_tokens=True, return_token_strs=False]
  detokenize request: [model, tokens]
  presets: [cheems, diffusion-attention, diffusion-hybrid, diffusion-mamba, doge, gated-deltanet,
    gdny, jamba, mamba, mamba2, mambay, mambay-2, phi4-mini-flash, s-gdny, samba, samba-yoco,
    sambay, sambay-2, sambay-a, sambay-aa, sambay-da, sambay-mlp, swa-yoco, transformer, transformer-ls]
  checkpoint families: [bamba, doge, falcon_h1, falcon_mamba, granitemoehybrid, jamba, lfm2,
    lfm2_moe, llama, mamba, mamba2, nemotron_h, phi4flash, qwen2, qwen3, qwen3_5, qwen3_5_moe,
    qwen3_5_moe_text, qwen3_5_text, qwen3_next, sdar]
  settings of every preset: [vocab_size, objective=ar, block_size, window, rope_base=10000.0,
    ntk_factor=1.0, tie_embeddings, parameterization.kind=sp, parameterization.base_width=256,
    parameterization.base_depth=8, parameterization.base_learning_rate, parameterization.deviation,
    parameterization.untied_deviation, depth, width]
  settings of cheems: [ffn=cdmoe, experts, top_k, balance, position=rope, gate=multiplicative]
  settings of diffusion-attention: [objective=diffusion]
  settings of diffusion-hybrid: [objective=diffusion]
  settings of diffusion-mamba: [objective=diffusion]
  settings of doge: [ffn=mlp, experts, top_k, balance]
  settings of jamba: [ffn=routed, experts, top_k, balance]
  mixer attention: [kind=attention, heads, bias=False, output_gate=False, scale, kv_heads, head_dim,
    window, sinks=0, qk_norm=False, rope.base=10000.0, rope.fraction=1.0, rope.ntk_factor=1.0,
    rope.scaling.factor, rope.scaling.kind=linear, rope.scaling.context, rope.scaling.slow_turns=1.0,
    rope.scaling.fast_turns=4.0, rope.scaling.kind=llama3, rope.scaling.fast_turns=32.0, rope.scaling.kind=yarn,
    rope.scaling.rounded=True, rope.scaling.amplitude=1.0, rope.scaling.kind=dynamic, out_bias=False,
    differential=False, export_kv, export_memory]
  mixer cross-attention: [kind=cross-attention, heads, bias=False, output_gate=False, scale,
    out_bias=False, differential=False, kv, head_dim]
  mixer dynamic-mask: [kind=dynamic-mask, heads, bias=False, output_gate=False, scale, kv_heads,
    head_dim, window, sinks=0, qk_norm=False, rope.base=10000.0, rope.fraction=1.0, rope.ntk_factor=1.0,
    rope.scaling.factor, rope.scaling.kind=linear, rope.scaling.context, rope.scaling.slow_turns=1.0,
    rope.scaling.fast_turns=4.0, rope.scaling.kind=llama3, rope.scaling.fast_turns=32.0, rope.scaling.kind=yarn,
    rope.scaling.rounded=True, rope.scaling.amplitude=1.0, rope.scaling.kind=dynamic, gate=multiplicative,
    gate_per=kv, keep_window, keep_own=False, keep_recent=0, out_bias]
  mixer gated-conv: [kind=gated-conv, bidirectional=False, export_memory, inner, conv=3, bias=False]
  mixer gated-deltanet: [kind=gated-deltanet, bidirectional=False, export_memory, heads, key_heads,
    key_dim=128, value_dim=128, conv=4, beta_max=1.0, gate_first=False]
  mixer gmu: [kind=gmu, memory, normalized=False, width]
  mixer mamba: [kind=mamba, bidirectional=False, export_memory, conv=4, conv_bias=True, bias=False,
    inner, rank, state=16, inner_norms=False, inner_gains=True, inner_eps]
  mixer mamba2: [kind=mamba2, bidirectional=False, export_memory, conv=4, conv_bias=True, bias=False,
    heads, head_dim=64, state=128, groups=1, norm_per_group=True, dt_min=0.0, dt_max, norm=after_gate,
    out_bias]
  mixer parallel: [kind=parallel, mixers.kind]
  mixer rotary-ssd: [kind=rotary-ssd, bidirectional=False, export_memory, heads, head_dim, state,
    rope.base=10000.0, rope.fraction=1.0, rope.ntk_factor=1.0, rope.scaling.factor, rope.scaling.kind=linear,
    rope.scaling.context, rope.scaling.slow_turns=1.0, rope.scaling.fast_turns=4.0, rope.scaling.kind=llama3,
    rope.scaling.fast_turns=32.0, rope.scaling.kind=yarn, rope.scaling.rounded=True, rope.scaling.amplitude=1.0,
    rope.scaling.kind=dynamic, conv, skip=False, conv_activation=silu, qk_norm=False, output_gate=False]
  ffn cdmoe: [kind=cdmoe, experts, top_k=8, balance=0.0, heads=4, key_dim=64, hidden, bias=False]
  ffn mlp: [kind=mlp, hidden, activation=swiglu, bias=False, export_memory]
  ffn peer: [kind=peer, experts, top_k=8, balance=0.0, heads=4, key_dim=64]
  ffn routed: [kind=routed, experts, top_k=2, balance=0.0, hidden, activation=swiglu, score=softmax,
    normalize=False, normalize_eps=1e-20, scale=1.0, selection_bias=False, groups=1, top_groups=1,
    shared, shared_gate=True, latent, bias=False]
  task mqar: [name=mqar, pairs, tokens_per_pair=16, vocab_size=256]
  task multi-key: [name=multi-key, keys=4, values=1, asked=1, key_spelling=words, value_spelling=digits,
    distractors=False]
  task multi-query: [name=multi-query, keys=4, values=1, asked=4, key_spelling=words, value_spelling=digits,
    distractors=False]
  task multi-value: [name=multi-value, keys=1, values=4, asked=1, key_spelling=words, value_spelling=digits,
    distractors=False]
  task needle: [name=needle, keys=1, values=1, asked=1, key_spelling=words, value_spelling=digits,
    distractors=False]
  task passkey: [name=passkey, digits=5, cued=False]
  task phonebook: [name=phonebook, digits=10, examples=2]
  task variable-tracking: [name=variable-tracking, chains=1, hops=4]
server:
  routes: [POST /detokenize, GET /health, GET /metrics, POST /tokenize, POST /v1/chat/completions,
    POST /v1/completions, GET /v1/models, 'GET /v1/models/{name}']
  metrics: [longreach_cached_tokens, longreach_generated_tokens, longreach_pages, longreach_pages_cached,
    longreach_pages_used, longreach_preemptions, longreach_prefilled_tokens, longreach_prefix_hits,
    longreach_prefix_snapshots, longreach_queue_depth, longreach_responses, longreach_slots,
    longreach_slots_used, longreach_time_between_tokens_seconds, longreach_time_to_first_token_seconds]
